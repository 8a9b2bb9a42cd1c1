// Not a module, so that it runs before the first paint.
{
  const system = matchMedia("(prefers-color-scheme: dark)");
  const root = document.documentElement;
  const isDark = () => (root.dataset.theme ? root.dataset.theme === "dark" : system.matches);

  function remembered(use) {
    try {
      return use(localStorage);
    } catch {
      return null; // Storage is turned off.
    }
  }

  root.dataset.theme = remembered((storage) => storage.getItem("magnitude-theme")) ?? "";

  addEventListener("DOMContentLoaded", () => {
    const button = document.getElementById("theme");
    const mark = () => button.setAttribute("aria-pressed", isDark());
    button.onclick = () => {
      const dark = !isDark();
      // Going back to the system's theme follows the system again.
      root.dataset.theme = dark === system.matches ? "" : dark ? "dark" : "light";
      remembered((storage) => storage.setItem("magnitude-theme", root.dataset.theme));
      mark();
    };
    system.onchange = mark;
    mark();
  });
}
