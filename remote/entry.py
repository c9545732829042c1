"""What `trust_remote_code=True` imports. It fetches the rest of the package and hands the work to its classes.

transformers and diffusers copy only one flat folder of remote code, and this package has subfolders. So `auto_map` and
`model_index.json` name the stand-in classes of this file, which must have no relative import.
"""

import hashlib
import importlib
import os
import shutil
import tempfile
from pathlib import Path
from types import ModuleType, SimpleNamespace

from huggingface_hub import snapshot_download
from transformers.dynamic_module_utils import HF_MODULES_CACHE, create_dynamic_module

# The code that travels with a model. Patterns, so that a user's own scripts in a clone stay out of what they upload.
ROOT_FILES = ("__init__.py", "*_yue2.py", "modeling_vae.py")
FOLDERS = (
    *("common", "engine", "loaders", "lyrics", "modeling", "remote"),
    *("score", "song", "tokenizer", "transcriber", "workflows"),
)
# A saved folder keeps engine/cache.py as remote/yue2_hf.engine.cache.py. In one flat folder the code replaces none of
# the user's files, and push_to_hub(), which looks one level deep, uploads all of it.
SAVED_PREFIX = "yue2_hf."

_downloads: dict[str, Path] = {}


def is_clone(root: Path) -> bool:
    return (root / "pipeline_yue2.py").is_file()


def code_files(root: Path) -> dict[str, Path]:
    """The files of a clone or a saved folder by their module's name, such as "engine.cache"."""
    if not is_clone(root):
        return {path.stem.removeprefix(SAVED_PREFIX): path for path in root.glob(f"remote/{SAVED_PREFIX}*.py")}
    patterns = (*ROOT_FILES, *(f"{folder}/**/*.py" for folder in FOLDERS))
    paths = (path.relative_to(root) for pattern in patterns for path in root.glob(pattern))
    # Hidden files are editors' copies, such as Jupyter's checkpoints.
    visible = (path for path in paths if not any(part.startswith(".") for part in path.parts))
    return {".".join(path.with_suffix("").parts): root / path for path in visible}


def save_code(folder: str | os.PathLike[str]) -> None:
    """Copy the running package into `folder`, so that it loads with `trust_remote_code=True`."""
    if is_clone(Path(folder)):
        return
    target = Path(folder, "remote")
    target.mkdir(parents=True, exist_ok=True)
    files = code_files(Path(__file__).parents[1])
    for module, path in code_files(Path(folder)).items():
        if module not in files:
            path.unlink()
    for module, path in files.items():
        shutil.copyfile(path, target / f"{SAVED_PREFIX}{module}.py")
    shutil.copyfile(__file__, target / "entry.py")


def download_code(repo: str, commit: str, **access: object) -> Path:
    # The last pattern is the copy in each part of a saved pipeline.
    unneeded = ["app/*", "benchmarks/*", "examples/*", "tests/*", "*/remote/*"]
    options: dict = {"revision": commit, "allow_patterns": "*.py", "ignore_patterns": unneeded} | access
    return Path(snapshot_download(repo, **options))


def import_package(root: Path) -> ModuleType:
    """Import the code in `root` under a name made from its contents, so that two revisions can share a process."""
    sources = {module: path.read_bytes() for module, path in sorted(code_files(root).items())}
    if "__init__" not in sources:
        raise FileNotFoundError(f"{root} has remote/entry.py but not the rest of the code; download the whole folder")
    digest = hashlib.sha256(b"\0".join(module.encode() + source for module, source in sources.items()))
    create_dynamic_module("transformers_modules")
    target = Path(HF_MODULES_CACHE, "transformers_modules", f"yue2_{digest.hexdigest()[:16]}")
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=target.parent) as staging:
            for module, source in sources.items():
                path = Path(staging, "code", *module.split(".")).with_suffix(".py")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(source)
            try:
                Path(staging, "code").rename(target)
            except OSError:
                if not target.exists():  # If it does, another process was first.
                    raise
    importlib.invalidate_caches()
    return importlib.import_module(f"transformers_modules.{target.name}")


def package_from(source: str | os.PathLike[str], options: dict[str, object]) -> ModuleType:
    """The package in a folder, or in a Hub repository at the commit that this file came from."""
    if Path(source).is_dir():
        return import_package(Path(source))
    repo = os.fspath(source)
    if repo not in _downloads or not _downloads[repo].exists():
        # transformers keeps this file in a folder named after its commit, so `revision` pins the whole package.
        access = {name: options[name] for name in ("cache_dir", "local_files_only", "token") if name in options}
        _downloads[repo] = download_code(repo, Path(__file__).parents[1].name, **access)
    return import_package(_downloads[repo])


def package_of(part: object) -> ModuleType:
    """The package that a config or a model came from."""
    return importlib.import_module(type(part).__module__.rpartition(".")[0])


class StandIn:
    """What an Auto class needs of the class that `auto_map` names. It returns the package's class called `name`."""

    name: str

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """The real classes save their own code."""

    @classmethod
    def from_pretrained(cls, source: str | os.PathLike[str], *args: object, **options: object) -> object:
        return getattr(package_from(source, options), cls.name).from_pretrained(source, *args, **options)


class Config(StandIn):
    name = "Yue2Config"


class VaeConfig(StandIn):
    name = "Yue2VaeConfig"


class Tokenizer(StandIn):
    name = "Yue2Tokenizer"


class Model(StandIn):
    """The Auto classes load the config first, and the model comes from the same package."""

    name = "Yue2ForCausalLM"

    @classmethod
    def from_pretrained(cls, source: str | os.PathLike[str], *args: object, **options: object) -> object:
        return getattr(package_of(options["config"]), cls.name).from_pretrained(source, *args, **options)

    @classmethod
    def _from_config(cls, config: object, **options: object) -> object:
        return getattr(package_of(config), cls.name)._from_config(config, **options)


class Vae(Model):
    name = "Yue2Vae"


class TextToAudio:
    """For `transformers.pipeline("text-to-audio")`, which reads these flags and then calls the class."""

    _load_tokenizer = True
    _load_processor = _load_image_processor = _load_video_processor = _load_feature_extractor = False

    def __new__(cls, model: object, **options: object) -> "TextToAudio":
        package = package_of(model)
        module = importlib.import_module(".loaders.text_to_audio", package.__name__)
        return module.Yue2TextToAudioPipeline(model, package.Yue2Pipeline, **options)


def load_pipeline(root: Path, options: dict[str, object]) -> object:
    """`Yue2Pipeline.from_pretrained` on the folder that diffusers was given, or that it downloaded."""
    repo_folder = root.parent.parent
    if root.parent.name != "snapshots" or not repo_folder.name.startswith("models--"):
        return import_package(root).Yue2Pipeline.from_pretrained(root, **options)
    # A folder in the Hub's cache, of which diffusers has downloaded only remote/.
    repo, cache = repo_folder.name.removeprefix("models--").replace("--", "/"), repo_folder.parent
    package = import_package(download_code(repo, root.name, cache_dir=cache))
    return package.Yue2Pipeline.from_pretrained(repo, revision=root.name, cache_dir=cache, **options)


def diffusers_classes() -> dict[str, type]:
    """diffusers never calls a custom pipeline's `from_pretrained`, and tells its constructor neither the folder nor
    the dtype. It does tell them to a model among the parts, so the only part is a `Source` that writes them down.
    """
    from transformers import PreTrainedModel

    # Not an import statement, which transformers would take as a requirement of everything in this file.
    diffusers = importlib.import_module("diffusers")

    class Source(PreTrainedModel):
        @classmethod
        def from_pretrained(cls, folder: str, **options: object) -> SimpleNamespace:
            given = {name: value for name, value in options.items() if value is not None}
            return SimpleNamespace(root=Path(folder).absolute().parent, options=given)

    class Yue2Pipeline(diffusers.DiffusionPipeline):  # type: ignore[name-defined]
        def __init__(
            self,
            remote: object,
            model: object = None,
            tokenizer: object = None,
            scheduler: object = None,
            vae: object = None,
            vae_revision: object = None,
            weights_repo: object = None,
            weights_revision: object = None,
            attn_implementation: object = None,
            backend: object = None,
            fast: object = None,
        ) -> None:
            """Never runs. diffusers reads from this signature which arguments to pass on."""

        def __new__(cls, remote: SimpleNamespace, **options: object) -> "Yue2Pipeline":
            return load_pipeline(remote.root, remote.options | options)  # type: ignore[return-value]

    return {"Source": Source, "Yue2Pipeline": Yue2Pipeline}


def __getattr__(name: str) -> type:
    # Made on demand, so that a model or a tokenizer loads without diffusers.
    if name not in ("Source", "Yue2Pipeline"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return diffusers_classes()[name]
