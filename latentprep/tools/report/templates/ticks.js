// The ids of the samples to leave out. The browser keeps them for this page's path, so they outlast
// a reload, and the file saved from a later report still lists what an earlier one left out.
function setUpTicks(boxes) {
  const [bar, count, unkept] = ["ticks", "ticked", "unkept"].map((id) => document.getElementById(id));
  const key = `latentprep ticks ${location.pathname}`;
  let ids = new Set();

  function withStorage(use) {
    try {
      use(localStorage);
    } catch (error) {
      if (!(error instanceof DOMException)) throw error;
      unkept.hidden = false; // storage is forbidden or full
    }
  }

  function show() {
    for (const box of boxes) box.checked = ids.has(box.value);
    const elsewhere = ids.size - boxes.filter((box) => box.checked).length;
    const earlier = elsewhere ? `, ${elsewhere} of them in an earlier report` : "";
    count.value = `${ids.size} ticked${earlier}`;
    bar.hidden = !ids.size;
  }

  function load() {
    withStorage((storage) => { ids = new Set(JSON.parse(storage.getItem(key))); });
    show();
  }

  function tick(chosen, isTicked) {
    for (const id of chosen) {
      if (isTicked) ids.add(id);
      else ids.delete(id);
    }
    withStorage((storage) => storage.setItem(key, JSON.stringify([...ids])));
    show();
  }

  for (const box of boxes) box.addEventListener("change", () => tick([box.value], box.checked));
  document.getElementById("untick").addEventListener("click", () => {
    if (!confirm(`Untick all ${ids.size}?`)) return;
    tick([...ids], false);
    document.getElementById("matches").focus({ preventScroll: true });
  });
  document.getElementById("save").addEventListener("click", () => {
    const file = new Blob([...ids].map((id) => `${id}\n`), { type: "text/plain;charset=utf-8" });
    const link = { href: URL.createObjectURL(file), download: "exclude.txt" };
    Object.assign(document.createElement("a"), link).click();
  });
  addEventListener("storage", load); // the page may be open twice
  addEventListener("pageshow", load);
  load();
  return tick;
}
