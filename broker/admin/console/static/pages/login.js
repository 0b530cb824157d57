import { change } from "../api.js";
import { fill, h } from "../dom.js";
import { sentence } from "../format.js";
import { field, submitButton, whileBusy } from "../widgets.js";

/** `reason` says why the user is here, if they did not ask to be. */
export function loginPage(reason, loggedIn) {
  const login = h("input", { required: true, autocomplete: "username", autocapitalize: "none", spellcheck: "false" });
  const passcode = h("input", { type: "password", autocomplete: "current-password" });
  const outcome = h("div", { role: "alert" }, reason && h("p", { class: "problem mild" }, reason));
  const submit = submitButton("Log in", { class: "primary" });

  const logIn = whileBusy(submit, "Logging in…", async () => {
    try {
      await change("POST", "session", { login: login.value, passcode: passcode.value });
      loggedIn();
    } catch (error) {
      fill(outcome, h("p", { class: "problem" }, sentence(error.message)));
      passcode.select();
    }
  });

  const form = h("form", { class: "card form login", onsubmit: logIn });
  form.append(h("h1", {}, "Log in"), outcome, field("User", login), field("Password", passcode), submit);
  return form;
}
