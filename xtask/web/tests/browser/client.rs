//! The library, compiled to WebAssembly.

use serde_json::{Value, json};
use tensor_testkit::{LinkFault, Middlebox, Server, Transport, eventually, relay_url};

use crate::driver::Browser;
use crate::{TOKEN, on_page, server};

/// Runs `call`, in which `module` is the probe's and `spec` and `token` are given.
fn call(browser: &Browser, call: &str, spec: &str, token: &str) -> Result<Value, String> {
    let load = "const module = await import('./probe.js'); await module.default();";
    browser.try_run(&format!("{load} const [spec, token] = arguments; {call}"), &[spec, token])
}

fn connect(browser: &Browser, spec: &str, token: &str) -> Result<Value, String> {
    call(browser, "window.probe = await module.Probe.connect(spec, token)", spec, token)
}

#[track_caller]
fn assert_computes(browser: &Browser) {
    assert_eq!(
        browser.run("return [...await probe.compute()]"),
        json!([8, 12, 18, 26, 8, 12, 10, 14])
    );
}

#[track_caller]
fn assert_fails(result: Result<Value, String>, words: &str) {
    assert!(result.as_ref().is_err_and(|it| it.contains(words)), "{words:?} is not in {result:?}");
}

#[test]
fn it_computes_right_values_over_both_transports() {
    let Some(browser) = on_page() else { return };
    for transport in [Transport::Ws, Transport::Relay] {
        let server = server(transport, &["--device", "cpu", "--device", "cpu", "--device", "cpu"]);
        assert_fails(connect(&browser, &server.spec, "wrong"), "did not let this client in");
        connect(&browser, &server.spec, TOKEN).unwrap();
        assert_computes(&browser);
        // That is more than a session may have on its way.
        assert_eq!(browser.run("return probe.echo(9_000_000)"), 0);
        assert_eq!(server.status().session_list[0].label, "a web page");
        let count = call(&browser, "return module.count_devices(spec, token)", &server.spec, TOKEN);
        assert_eq!(count.unwrap(), 3);
        browser.run("probe.free()");
        eventually("the page's sessions end with their handles", || server.status().sessions == 0);
    }
}

#[test]
fn listing_devices_fails_as_a_whole() {
    let Some(browser) = on_page() else { return };
    let flags = ["--device", "cpu", "--device", "cpu", "--device", "cpu", "--max-sessions", "2"];
    let server = server(Transport::Ws, &flags);
    assert_fails(
        call(&browser, "return module.count_devices(spec, token)", &server.spec, TOKEN),
        "is full",
    );
    eventually("no session is left", || server.status().sessions == 0);
}

#[test]
fn a_call_that_would_block_names_its_async_form() {
    let Some(browser) = on_page() else { return };
    let server = server(Transport::Ws, &[]);
    connect(&browser, &server.spec, TOKEN).unwrap();
    let forms = ["init", "devices", "status", "to_vec", "sync", "stats", "memory"];
    assert_eq!(
        call(&browser, "return probe.blocking(spec)", &server.spec, TOKEN).unwrap(),
        json!(forms.map(|form| format!("a browser cannot block; use {form}_async")))
    );
    assert_eq!(
        browser.run("return probe.flood()"),
        json!(["a browser cannot block; await device.ready() before this op", "0 lost"])
    );
    // That is more than a session may have on its way.
    assert_eq!(browser.run("return probe.count(80)"), 400_000);
    assert_computes(&browser);
}

#[test]
fn a_page_whose_timers_are_held_back_keeps_its_link_and_leaves_no_timer_behind() {
    let Some(browser) = on_page() else { return };
    let server = server(Transport::Ws, &["--keep-alive", "1s"]);
    // A browser does this to a page that has been hidden for some minutes.
    browser.run(
        "const [set, clear] = [setTimeout, clearTimeout];
        window.timers = new Set();
        window.setTimeout = (action, delay) => {
            const timer = set(action, delay < 100 ? delay : 600_000);
            if (delay >= 100) timers.add(timer);
            return timer;
        };
        window.clearTimeout = (timer) => (timers.delete(timer), clear(timer));",
    );
    connect(&browser, &server.spec, TOKEN).unwrap();
    eventually("eight periods have passed", || server.status().session_list[0].age_seconds > 8.0);
    assert_eq!(browser.run("return probe.reconnects()"), 0);
    assert_ne!(browser.run("return timers.size"), 0);
    browser.run("probe.free()");
    eventually("each timer is cleared", || browser.run("return timers.size") == 0);
}

/// Cuts the link in the middle of an upload, and mends it once the server has seen that.
fn survives_a_cut(browser: &Browser, server: &Server, middlebox: &Middlebox, spec: &str) {
    connect(browser, spec, TOKEN).unwrap();
    assert_computes(browser);
    // The status comes over WebSocket and directly, whichever way the page comes.
    let direct: teletensor::RemoteOptions = server.printed[0].parse().unwrap();
    let is_connected =
        || direct.clone().credential(TOKEN).host().status().unwrap().session_list[0].connected;
    browser.run("window.echoed = probe.echo(1_500_000)");
    middlebox.set_down(true);
    eventually("the server has lost the link", || !is_connected());
    middlebox.set_down(false);
    assert_eq!(browser.run("return echoed"), 0);
    assert_computes(browser);
    assert!(browser.run("return probe.reconnects()").as_u64().unwrap() > 0);
}

#[test]
fn a_session_survives_a_cut_websocket() {
    let Some(browser) = on_page() else { return };
    let server = server(Transport::Ws, &[]);
    let middlebox = Middlebox::start(server.address(), LinkFault::None);
    survives_a_cut(&browser, &server, &middlebox, &middlebox.before(&server.spec));
}

#[test]
fn a_session_survives_the_loss_of_its_relay() {
    let Some(browser) = on_page() else { return };
    let middlebox = Middlebox::start(relay_url().trim_start_matches("http://"), LinkFault::None);
    let (home, relay) = (tempfile::tempdir().unwrap(), middlebox.before(relay_url()));
    let flags =
        ["--iroh", "--relay-only", "--relays", &relay, "--keep-alive", "500ms", "--grace", "3m"];
    let mut command = Server::command(Transport::Ws, &flags);
    command.env("TELETENSOR_HOME", home.path()).env("TELETENSOR_TOKEN", TOKEN);
    let server = Server::from_command(&mut command, Transport::Relay);
    survives_a_cut(&browser, &server, &middlebox, &server.spec);
}

#[test]
fn a_page_of_another_origin_is_refused() {
    let Some(browser) = on_page() else { return };
    let server =
        Server::with_token(Transport::Ws, TOKEN, &["--allow-origin", "https://example.org"]);
    let remedy = format!("--allow-origin {}", *crate::ORIGIN);
    assert_fails(connect(&browser, &server.spec, TOKEN), &remedy);
    eventually("the server says why", || {
        server
            .status()
            .recent_errors
            .iter()
            .any(|it| it.message.contains(&format!("origin {:?} is not allowed", *crate::ORIGIN)))
    });
    assert_eq!(server.status().sessions, 0);
}

#[test]
fn an_address_that_a_browser_cannot_use_says_why() {
    let Some(browser) = on_page() else { return };
    assert_fails(connect(&browser, &server(Transport::Wss, &[]).spec, TOKEN), "cannot pin");
    assert_fails(
        connect(&browser, &server(Transport::Iroh, &[]).spec, TOKEN),
        "through a relay only",
    );
}
