//! Links at a fixed address on Linux. That spares 8 MiB of relocations, and keeps the folder of
//! `cargo xtask gpu-check` under its limit.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("TARGET").is_ok_and(|target| target.ends_with("-linux-gnu")) {
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
}
