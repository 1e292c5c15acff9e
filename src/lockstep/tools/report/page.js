// Shows the values under the pointer. The page is complete without this.
for (const svg of document.querySelectorAll("svg[data-readout]")) {
  const series = JSON.parse(svg.dataset.readout); // [[label, [[x, step or time, value], ...]], ...]
  const box = svg.parentNode.querySelector(".readout");
  const unit = svg.dataset.unit; // of time; empty for steps
  const when = (at) => (unit ? `after ${at} ${unit}` : `at step ${at.toLocaleString("en")}`);
  const cursor = svg.querySelector(".cursor");

  svg.addEventListener("pointermove", (event) => {
    const bounds = svg.getBoundingClientRect();
    const share = (event.clientX - bounds.left) / bounds.width;
    const x = share * svg.viewBox.baseVal.width;
    const nearest = (points) => points.reduce((a, b) => (Math.abs(b[0] - x) < Math.abs(a[0] - x) ? b : a));
    const found = series.map(([, points]) => nearest(points));
    box.textContent = found
      .map(([, at, value], index) => [series[index][0], `${value} ${when(at)}`].filter(Boolean).join(": "))
      .join("\n");
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, nearest(found)[0]);
    box.style.left = share > 0.5 ? "56px" : "";
    box.style.right = share > 0.5 ? "" : "16px";
    box.hidden = false;
  });
  svg.addEventListener("pointerleave", () => (box.hidden = true));
}
