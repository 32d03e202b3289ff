// When an example run is expanded, scroll to the step of its finding.

for (const example of document.querySelectorAll("details")) {
  example.addEventListener("toggle", () => {
    const target = example.querySelector(".steps mark") ?? example.querySelector(".found");
    if (!example.open || !target) return;
    const steps = target.closest(".steps");
    steps.scrollTop = target.offsetTop - steps.clientHeight / 3;
  });
}
