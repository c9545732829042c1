// What has to work in the browser alone, even while the server is down.
window.studio = {
  DRAFT: "yue2-studio-draft",
  isRestored: false,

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

  // Gradio keeps each player's <audio> in the shadow root of its waveform.
  pauseOthers(playing) {
    for (const part of document.querySelectorAll(".player div")) {
      if (!part.closest(`#${playing}`)) part.shadowRoot?.querySelector("audio")?.pause();
    }
  },
};

// A browser treats a held note as noise, and fades it out of a recording. Gradio has no setting for that.
if (navigator.mediaDevices) {
  const getUserMedia = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
  const untreated = { noiseSuppression: false, echoCancellation: false, autoGainControl: false };
  navigator.mediaDevices.getUserMedia = wanted => getUserMedia({ audio: { ...wanted.audio, ...untreated } });
}
