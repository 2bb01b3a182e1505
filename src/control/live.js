// Replaces <main> with the server's current version. Unlike a reload, this keeps the scroll position.
async function refreshPage() {
  try {
    const response = await fetch(location.href);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const newMain = page.querySelector("main");
    // Replacing the element would clear a text selection.
    if (newMain && getSelection().isCollapsed) {
      document.querySelector("main").replaceWith(newMain);
      document.title = page.title;
    }
    document.querySelector("#disconnected").hidden = Boolean(newMain);
  } catch {
    document.querySelector("#disconnected").hidden = false;
  }
  setTimeout(refreshPage, 2000);
}
setTimeout(refreshPage, 2000);
