//! The example page, as a person uses it.

use serde_json::json;
use tensor_testkit::{LinkFault, Middlebox, Transport};

use crate::driver::Browser;
use crate::{TOKEN, on_page, server};

fn connect(browser: &Browser, spec: &str, token: &str) {
    let fill = "const form = document.forms[0];
        [form.device.value, form.token.value] = arguments;
        form.querySelector('button').click()";
    browser.try_run(fill, &[spec, token]).unwrap();
}

/// Checks the picture against the set itself, where the view's centre is `x`, `y`.
#[track_caller]
fn assert_shows(browser: &Browser, [x, y]: [f64; 2], pitch: f64) {
    let is_black = "const { data } = document.querySelector('canvas').getContext('2d').getImageData(0, 0, 640, 400);
        return Array.from({ length: 640 * 400 }, (_, i) => +!(data[4 * i] | data[4 * i + 1] | data[4 * i + 2])).join('')";
    let black = browser.run(is_black);
    let is_inside = |pixel: usize| {
        let c = [
            x + pitch * ((pixel % 640) as f64 - 320.0),
            y + pitch * ((pixel / 640) as f64 - 200.0),
        ];
        let next = |[a, b]: &[f64; 2]| Some([a * a - b * b + c[0], 2.0 * a * b + c[1]]);
        std::iter::successors(Some([0.0; 2]), next).take(160).all(|[a, b]| a * a + b * b <= 4.0)
    };
    let pixels = black.as_str().unwrap().bytes().enumerate();
    // At the set's edge, f32 and f64 part ways.
    let wrong = pixels.filter(|(pixel, black)| (*black == b'1') != is_inside(*pixel)).count();
    assert!(wrong < 200, "{wrong} pixels are wrong");
}

#[test]
fn it_draws_pans_and_zooms_and_shows_what_happens_to_its_link() {
    let Some(browser) = on_page() else { return };
    let mut server = server(Transport::Ws, &[]);
    let middlebox = Middlebox::start(server.address(), LinkFault::None);
    let (spec, pitch) = (middlebox.before(&server.spec), 3.6 / 640.0);
    browser.wait_for("#state", "Start a server");
    connect(&browser, "<b>nowhere", "");
    browser.wait_for("#state", "\"<b>nowhere\" is malformed");
    connect(&browser, &spec, "wrong");
    browser.wait_for("#state", "did not let this client in");
    connect(
        &browser,
        &format!("TELETENSOR_TOKEN={TOKEN} TELETENSOR_DEVICE='{spec}' cargo run"),
        "",
    );
    assert!(browser.wait_for("#costs", "Frame 1:").contains(" ms, "));
    assert_shows(&browser, [-0.7, 0.0], pitch);

    // The canvas is shown at five quarters of its size.
    let canvas = browser.run("return document.querySelector('canvas')");
    let act = |kind: &str, actions| {
        browser
            .post(
                "/actions",
                json!({ "actions": [{ "type": kind, "id": kind, "actions": actions }] }),
            )
            .unwrap()
    };
    let to = |x: i32, y: i32| json!({ "type": "pointerMove", "origin": canvas, "x": x, "y": y, "duration": 0 });
    let button = |kind: &str| json!({ "type": kind, "button": 0 });
    act("pointer", json!([to(0, 0), button("pointerDown"), to(10, 25), button("pointerUp")]));
    assert!(browser.wait_for("#costs", "Frame 2:").contains("250.1 KiB received"));
    let centre = [-0.7 - 8.0 * pitch, -20.0 * pitch];
    assert_shows(&browser, centre, pitch);

    middlebox.set_down(true);
    browser.wait_for("#state", "Reconnecting");
    act("key", json!([{ "type": "keyDown", "value": "+" }, { "type": "keyUp", "value": "+" }]));
    middlebox.set_down(false);
    assert!(browser.wait_for("#costs", "Frame 3:").contains("Reconnects: 1."));
    assert_shows(&browser, centre, 0.7 * pitch);
    browser.wait_for("#state", "Connected to");

    act(
        "wheel",
        json!([{ "type": "scroll", "origin": canvas, "x": 0, "y": 0, "deltaX": 0, "deltaY": -120 }]),
    );
    browser.wait_for("#costs", "Frame 4:");
    browser.screenshot("fractal");

    server.restart();
    browser.wait_for("#state", "session lost");
}
