//! The server's live page.

use teletensor::{DType, Tensor};
use tensor_testkit::{Server, Transport, eventually, has_program};

use crate::driver::Browser;

#[test]
fn it_shows_sessions_throughput_and_errors_with_names_as_text() {
    if !has_program("chromedriver") {
        return;
    }
    let (server, address) = Server::with_page(Transport::Ws, "a-secret", &[]);
    let browser = Browser::open(&format!("http://anyone:a-secret@{address}/"));
    browser.wait_for("#sessions", "None.");
    assert!(browser.text("#devices").contains("weights on disk"));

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

    drop(server);
    browser.wait_for("#state", "does not answer");
}
