//! Builds the fractal's page, and serves it on the address that is given.

mod page;

fn main() -> anyhow::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:8080".into());
    anyhow::ensure!(address.contains(':'), "usage: cargo xtask fractal [HOST:PORT]");
    let origin = page::serve(&page::build(false)?, &address)?;
    println!("Open {origin}, and start a server that lets the page in:");
    println!("  cargo run --release -p teletensor-cli -- serve --allow-origin {origin}");
    println!("Paste the device string and the token that it prints into the page.");
    loop {
        std::thread::park();
    }
}
