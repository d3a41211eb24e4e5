//! The client and both pages, in headless Chromium against real server processes.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod client;
mod driver;
mod fractal;
mod operator;
// As a library, `cargo test --doc` would build it, and wasm-bindgen's generator with it.
#[path = "../../src/page.rs"]
mod page;

use std::sync::LazyLock;

use tensor_testkit::{Server, Transport, has_program, skips};

use crate::driver::Browser;

const TOKEN: &str = "a-secret";

/// Where the fractal's page and the probe's module are served.
static ORIGIN: LazyLock<String> =
    LazyLock::new(|| page::serve(&page::build(true).unwrap(), "127.0.0.1:0").unwrap());

/// A browser on the fractal's page, or none if this machine lacks what that takes.
fn on_page() -> Option<Browser> {
    let can_build =
        || page::check_tools().map_or_else(|why| !skips("REQUIRE_TOOLS", why), |()| true);
    let origin = (has_program("chromedriver") && can_build()).then(|| ORIGIN.as_str())?;
    Some(Browser::open(origin))
}

/// A server that lets the page in.
fn server(transport: Transport, arguments: &[&str]) -> Server {
    Server::with_token(transport, TOKEN, &[&["--allow-origin", &ORIGIN], arguments].concat())
}
