"use strict";

// Only the clips on screen are fetched and played.
const stillness = matchMedia("(prefers-reduced-motion: reduce)");
const watcher = new IntersectionObserver((entries) => {
  for (const { target: video, isIntersecting } of entries) {
    if (isIntersecting && !video.src) video.src = video.dataset.src;
    if (isIntersecting && !stillness.matches) play(video);
    else video.pause();
  }
});

// A clip that has not been on screen still shows its first frame, as in print.
function showPosters() {
  for (const video of document.querySelectorAll(".card:not([hidden]) video:not([poster])")) {
    video.poster = video.dataset.poster;
  }
}

function play(video) {
  video.play().catch((error) => {
    if (error.name !== "AbortError") video.controls = true; // scrolling away is no failure
  });
}

for (const video of document.querySelectorAll("video")) {
  watcher.observe(video);
  // The two clips of a pair stop and start together, so that one frame can be compared.
  video.addEventListener("click", () => {
    const { paused, currentTime } = video;
    for (const member of video.closest(".pair").querySelectorAll("video")) {
      if (paused) play(member);
      else member.pause();
      member.currentTime = currentTime;
    }
  });
}

function setUpGallery(grid) {
  const [search, bucket, fault, matches, more] = ["search", "bucket", "fault", "matches", "more"]
    .map((id) => document.getElementById(id));
  const pageSize = Number(grid.dataset.page);
  const cards = [...grid.children].map((element) => ({
    element,
    bucket: element.dataset.in,
    faults: element.dataset.faults ? ["any", ...element.dataset.faults.split(" ")] : [],
    text: [".source", ".caption"]
      .map((part) => element.querySelector(part).textContent.toLowerCase())
      .join("\n"),
  }));
  let limit = pageSize;

  function show(newLimit) {
    limit = newLimit;
    const words = search.value.toLowerCase().split(/\s+/);
    let count = 0;
    for (const card of cards) {
      const fits = (!bucket.value || card.bucket === bucket.value)
        && (!fault.value || card.faults.includes(fault.value))
        && words.every((word) => card.text.includes(word));
      card.element.hidden = !fits || ++count > limit;
      if (!card.element.hidden) revealCut(card.element);
    }
    matches.value = count ? `${count} of ${cards.length}` : "No sample here matches";
    more.hidden = count <= limit;
    showPosters();
  }

  function choose(select, value) {
    search.value = bucket.value = fault.value = "";
    if (![...select.options].some((option) => option.value === value)) {
      select.add(new Option(`${value} (0)`, value));
    }
    select.value = value;
    show(pageSize);
    grid.parentElement.scrollIntoView();
  }

  for (const control of [search, bucket, fault]) {
    control.addEventListener("input", () => show(pageSize));
  }
  more.addEventListener("click", () => show(limit + pageSize));
  document.addEventListener("click", ({ target }) => {
    const chosen = target.closest("[data-bucket], [data-fault]")?.dataset;
    if (chosen) choose(chosen.bucket ? bucket : fault, chosen.bucket ?? chosen.fault);
  });
  show(pageSize);
}

// A long caption scrolls, and its cut is the part to see.
function revealCut(card) {
  const cut = card.querySelector("del");
  if (!cut) return;
  const line = parseFloat(getComputedStyle(cut).lineHeight);
  cut.parentElement.scrollTop = (Math.round(cut.offsetTop / line) - 1) * line;
}

const grid = document.getElementById("cards");
if (grid) setUpGallery(grid);
showPosters();
