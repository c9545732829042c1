// What has to work in the browser alone, even while the server is down.
window.studio = {
  DRAFT: "yue2-studio-draft",
  isRestored: false,
  isEdited: false,

  // Whether the editor's last change was the user's, and not a button's.
  wasEdited() {
    const answer = this.isEdited;
    this.isEdited = false;
    return answer;
  },

  // A tab reloads its own draft. A new tab starts from the draft that was typed last.
  restoreDraft(names, values) {
    const draft = JSON.parse(sessionStorage.getItem(this.DRAFT) ?? localStorage.getItem(this.DRAFT) ?? "{}");
    this.isRestored = true;
    return names.map((name, index) => draft[name] ?? values[index]);
  },

  saveDraft(names, values) {
    // Until then the fields are still empty, and would overwrite the draft.
    if (!this.isRestored) return;
    const draft = JSON.stringify(Object.fromEntries(names.map((name, index) => [name, values[index]])));
    sessionStorage.setItem(this.DRAFT, draft);
    localStorage.setItem(this.DRAFT, draft);
  },

  // The numbers are the background of the score's field, and scroll with its text. Gradio's own code editor would strip
  // the score's last newline, and so change its tokens.
  numberLines(text) {
    const rows = (text ?? "").split("\n").map((_, at) => `<text x="34" y="${20 * at + 22}">${at + 1}</text>`);
    const size = `width="40" height="${20 * rows.length + 16}"`;
    const font = 'font-family="monospace" font-size="12" text-anchor="end" fill="#808089"';
    const svg = `<svg xmlns="http://www.w3.org/2000/svg" ${size} ${font}>${rows.join("")}</svg>`;
    document.body.style.setProperty("--line-numbers", `url("data:image/svg+xml,${encodeURIComponent(svg)}")`);
  },

  // Gradio keeps each player's <audio> in the shadow root of its waveform.
  pauseOthers(playing) {
    for (const part of document.querySelectorAll(".player div")) {
      if (!part.closest(`#${playing}`)) part.shadowRoot?.querySelector("audio")?.pause();
    }
  },
};

// Gradio's own input event misses pasting and deleting. Its dropdowns choose on mousedown.
for (const [event, fields] of [["input", "#editor, #score"], ["mousedown", "#editor [role=option]"]]) {
  document.addEventListener(event, ({ target }) => (studio.isEdited ||= !!target.closest?.(fields)), true);
}

// A browser treats a held note as noise, and fades it out of a recording. Gradio has no setting for that.
if (navigator.mediaDevices) {
  const getUserMedia = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
  const untreated = { noiseSuppression: false, echoCancellation: false, autoGainControl: false };
  navigator.mediaDevices.getUserMedia = wanted => getUserMedia({ audio: { ...wanted.audio, ...untreated } });
}
