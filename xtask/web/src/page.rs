//! Builds WebAssembly modules for a page, and serves a page's folder.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use tiny_http::{Header, Response, Server};
use wasm_bindgen_cli_support::Bindgen;

const TARGET: &str = "wasm32-unknown-unknown";
/// Names the `bin` folder of another Rust toolchain, for where rustup cannot add the target.
const TOOLCHAIN: &str = "TELETENSOR_WASM_TOOLCHAIN";

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn tool(name: &str) -> Command {
    let mut command = Command::new(name);
    if let Some(folder) = std::env::var_os(TOOLCHAIN) {
        let rest = std::env::var_os("PATH").unwrap_or_default();
        let folders = [folder.into()].into_iter().chain(std::env::split_paths(&rest));
        command.env("PATH", std::env::join_paths(folders).unwrap_or_default());
    }
    // Cargo sets these for this program. Build scripts watch some, and would run again.
    let own = |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in std::env::vars_os().filter(|(name, _)| own(&name.to_string_lossy())) {
        command.env_remove(name);
    }
    command.current_dir(root());
    command
}

/// Checks that the tools for a browser's module are here, and adds Rust's target if it is not.
pub fn check_tools() -> Result<()> {
    let found = tool("rustc").args(["--print", "target-libdir", "--target", TARGET]).output()?;
    let added =
        || tool("rustup").args(["target", "add", TARGET]).status().is_ok_and(|it| it.success());
    ensure!(
        Path::new(String::from_utf8(found.stdout)?.trim()).is_dir() || added(),
        "Rust has no target {TARGET}; add it, or set {TOOLCHAIN} to the bin folder of a toolchain that has it"
    );
    ensure!(
        tool("clang").arg("--version").output().is_ok(),
        "Iroh's cryptography needs clang; install it"
    );
    Ok(())
}

/// Builds the fractal's page and gives its folder. `with_probe` adds the module that tests call.
pub fn build(with_probe: bool) -> Result<PathBuf> {
    check_tools()?;
    let target = root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()));
    let mut cargo = tool("cargo");
    cargo.args(["build", "--package", "fractal", "--lib", "--profile", "web", "--target", TARGET]);
    ensure!(
        cargo.args(with_probe.then_some("--examples")).status()?.success(),
        "the module did not build"
    );

    let (built, folder) = (target.join(TARGET).join("web"), target.join("fractal"));
    for module in ["fractal.wasm"].into_iter().chain(with_probe.then_some("examples/probe.wasm")) {
        let mut bindgen = Bindgen::new();
        bindgen.input_path(built.join(module)).web(true)?.omit_default_module_path(false);
        bindgen.remove_name_section(true).generate(&folder)?;
    }
    for file in root().join("examples/fractal/page").read_dir()? {
        let file = file?;
        std::fs::copy(file.path(), folder.join(file.file_name()))?;
    }
    Ok(folder)
}

/// Serves the files of `folder` on `address` until the process ends. Gives the page's origin.
pub fn serve(folder: &Path, address: &str) -> Result<String> {
    let server = Server::http(address).map_err(|e| anyhow!(e));
    let server = server.with_context(|| format!("cannot listen on {address}"))?;
    let (origin, folder) = (format!("http://{}", server.server_addr()), folder.to_owned());
    std::thread::spawn(move || {
        for request in server.incoming_requests() {
            let _ = match file(&folder, request.url()) {
                Some((bytes, kind)) => {
                    request.respond(Response::from_data(bytes).with_header(kind))
                }
                None => request.respond(Response::empty(404)),
            };
        }
    });
    Ok(origin)
}

fn file(folder: &Path, url: &str) -> Option<(Vec<u8>, Header)> {
    let name = url.split('?').next()?.strip_prefix('/')?;
    let name = if name.is_empty() { "index.html" } else { name };
    let kind = match name.rsplit_once('.')?.1 {
        "html" => "text/html; charset=utf-8",
        "js" => "text/javascript",
        "wasm" => "application/wasm",
        _ => return None,
    };
    let found = folder.read_dir().ok()?.flatten().find(|it| it.file_name() == name)?;
    Some((std::fs::read(found.path()).ok()?, Header::from_bytes("Content-Type", kind).ok()?))
}
