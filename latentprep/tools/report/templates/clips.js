"use strict";

// A pair's clips stop and start together, so that one frame can be compared. They play while they
// are on screen, unless the reader has paused them, and are not fetched before.
const prefersStillness = matchMedia("(prefers-reduced-motion: reduce)").matches;

function setUpPair(pair) {
  const videos = [...pair.querySelectorAll("video")];
  let isPaused = prefersStillness;
  let isOnScreen = false;

  function update() {
    for (const video of videos) {
      video.parentElement.ariaLabel = isPaused ? "Play" : "Pause";
      video.parentElement.classList.toggle("paused", isPaused);
      if (isOnScreen && !video.src) video.src = video.dataset.src;
      if (isOnScreen && !isPaused) video.play().catch((error) => explain(video, error));
      else video.pause();
    }
  }

  function explain(video, error) {
    if (error.name === "NotAllowedError") { // the browser waits for a click
      isPaused = true;
      update();
    } else if (error.name !== "AbortError") { // scrolling away is no failure
      video.parentElement.classList.add("unplayable");
    }
  }

  for (const video of videos) {
    video.parentElement.addEventListener("click", () => {
      const { currentTime } = video;
      isPaused = !isPaused;
      update();
      for (const member of videos) member.currentTime = currentTime;
    });
  }
  new IntersectionObserver((entries) => {
    isOnScreen = entries.at(-1).isIntersecting;
    update();
  }).observe(pair);
}

// A clip that has not been on screen still shows its first frame, as in print.
function showPosters() {
  for (const video of document.querySelectorAll(".card:not([hidden]) video:not([poster])")) {
    video.poster = video.dataset.poster;
  }
}

document.querySelectorAll(".pair").forEach(setUpPair);
showPosters();
