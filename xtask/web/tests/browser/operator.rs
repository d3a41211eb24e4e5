//! The server's live page.

use serde_json::json;
use teletensor::{DType, Tensor, TokenInfo};
use tensor_testkit::{Server, Transport, eventually, has_program};

use crate::driver::Browser;

/// Types `token` into the page's form, once that is shown.
fn sign_in(browser: &Browser, token: &str) {
    eventually("the form is shown", || browser.run("return document.forms[0].hidden") == false);
    let found = browser.post("/element", json!({ "using": "css selector", "value": "#token" }));
    let field = found.unwrap().as_object().unwrap().values().next().unwrap().clone();
    let keys = format!("/element/{}/value", field.as_str().unwrap());
    browser.post(&keys, json!({ "text": format!("{token}\n") })).unwrap();
}

/// Waits until the page has shown two more answers of the server.
fn wait_for_refreshes(browser: &Browser) {
    let asked = || browser.run("return performance.getEntriesByType('resource').length").as_u64();
    let enough = asked().map(|count| count + 3);
    eventually("the page has asked again", || asked() >= enough);
}

#[test]
fn it_asks_for_a_token_says_whose_it_is_and_asks_again_once_that_is_revoked() {
    if !has_program("chromedriver") {
        return;
    }
    let (server, address) = Server::with_page(Transport::Ws, "sécret", &[]);
    let admin = server.host().admin();
    let ann = admin.add_token(&TokenInfo::new("ann")).unwrap();
    let browser = Browser::open(&format!("http://{address}/"));
    browser.wait_for("#why", "needs a token");
    browser.screenshot("operator-sign-in");
    sign_in(&browser, "wrong");
    browser.wait_for("#why", "does not know this token");

    sign_in(&browser, "sécret");
    browser.wait_for("#who", "Signed in as default (admin)");
    browser.post("/refresh", json!({})).unwrap();
    browser.wait_for("#errors", "a wrong token over HTTP");
    browser.run("document.querySelector('#sign-out').click()");
    assert!(!browser.run("return document.body.textContent").to_string().contains("wrong token"));
    browser.post("/refresh", json!({})).unwrap();
    browser.wait_for("#why", "needs a token");

    sign_in(&browser, str::from_utf8(ann.expose()).unwrap());
    assert_eq!(browser.wait_for("#who", "ann"), "Signed in as ann");
    admin.revoke_token("ann").unwrap();
    browser.wait_for("#why", "revoked");
    assert_eq!(browser.run("return document.querySelector('main').checkVisibility()"), false);
    // Only a challenge of another kind makes a browser open a box of its own.
    let challenge =
        "const answer = await fetch('status.json', { headers: { Authorization: 'Bearer x' } });
                     return answer.headers.get('WWW-Authenticate')";
    assert_eq!(browser.run(challenge), "Bearer realm=\"Teletensor\"");
}

#[test]
fn rows_are_readable_and_bars_whole_in_a_narrow_window() {
    if !has_program("chromedriver") {
        return;
    }
    let flags = ["--memory-limit", "100MiB"];
    let (server, address) = Server::with_page(Transport::Ws, "a-secret", &flags);
    let device = server.options().label("nightly-evaluation of resnet").init().unwrap();
    let _held = Tensor::ones([38 << 20], DType::U8, &device).unwrap();
    Tensor::ones([1 << 30], DType::U8, &device).unwrap().to_vec::<u8>().unwrap_err();
    let browser = Browser::open(&format!("http://{address}/"));
    sign_in(&browser, "a-secret");
    browser.wait_for("#errors", "out of memory");
    let measure = "
        const boxes = [...document.querySelectorAll('td, progress')].map((it) => it.getBoundingClientRect());
        const label = new Range();
        label.selectNodeContents(document.querySelector('#sessions .free'));
        return {
            overflow: Math.max(...boxes.map((it) => it.right)) - document.documentElement.clientWidth,
            labelLines: label.getClientRects().length,
            share: document.querySelector('progress').position,
        }";
    for width in [390, 600, 900, 1130, 1400] {
        browser.resize(width, 900);
        let seen = browser.run(measure);
        assert!(seen["overflow"].as_f64().unwrap() <= 0.0, "{width}: {seen}");
        assert!(seen["labelLines"].as_u64().unwrap() <= 2, "{width}: {seen}");
        assert!((0.38..0.40).contains(&seen["share"].as_f64().unwrap()), "{width}: {seen}");
        browser.screenshot(&format!("operator-{width}"));
    }
}

#[test]
fn it_shows_sessions_throughput_and_errors_with_names_as_text() {
    if !has_program("chromedriver") {
        return;
    }
    let (server, address) = Server::with_page(Transport::Ws, "a-secret", &[]);
    let browser = Browser::open(&format!("http://{address}/"));
    sign_in(&browser, "a-secret");
    browser.wait_for("#sessions", "None.");
    assert!(browser.text("#devices").contains("weights on disk"));

    browser.resize(1200, 760);
    let label = "<img src=x onerror=alert(1)> & <b>bold</b>";
    let device = server.options().label(label).init().unwrap();
    let x = Tensor::ones([1024, 4096], DType::F32, &device).unwrap();
    let far = Tensor::from_vec(vec![5000i32], [1], &device).unwrap();
    let cause = x.index_select(0, &far).unwrap().to_vec::<f32>().unwrap_err();
    browser.wait_for("#sessions", label);
    browser.wait_for("#errors", &cause.to_string());
    assert_eq!(browser.run("return document.querySelectorAll('td img, td b').length"), 0);

    let steps = "return document.querySelector('figure:last-child polygon').points.length / 4";
    eventually("the chart has some seconds", || {
        x.to_vec::<f32>().unwrap();
        browser.run(steps).as_u64().unwrap() > 4
    });
    browser.wait_for("figure:last-child small", "iB/s");
    let foreign = "return performance.getEntriesByType('resource').filter((it) => new URL(it.name).host != location.host).length";
    assert_eq!(browser.run(foreign), 0);
    browser.screenshot("operator");

    // A selection outlasts refreshes, a newer error, and its own row's move to the top.
    browser
        .run("getSelection().selectAllChildren(document.querySelector('#errors td:last-child'))");
    for index in [6000i32, 5000] {
        let far = Tensor::from_vec(vec![index], [1], &device).unwrap();
        x.index_select(0, &far).unwrap().to_vec::<f32>().unwrap_err();
        wait_for_refreshes(&browser);
        assert!(browser.text("#errors tbody tr").contains(&index.to_string()));
        assert_eq!(browser.run("return getSelection().toString().trim()"), cause.to_string());
    }

    let opacity = "return getComputedStyle(document.querySelector('main')).opacity";
    assert_eq!(browser.run(opacity), "1");
    drop(server);
    browser.wait_for("#state", "does not answer. These figures are ");
    let first = browser.text("#state");
    eventually("the age grows", || browser.text("#state") != first);
    assert_eq!(browser.run(opacity), "0.5");
}
