"""What is built on the stages. A workflow is handed the pipeline and never imports it."""
