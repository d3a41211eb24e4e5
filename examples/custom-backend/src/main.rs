//! Serves the abacus on a free loopback port, until Ctrl+C.

use teletensor::{RemoteServer, Result};

fn main() -> Result<()> {
    let server = RemoteServer::new([custom_backend::device()])
        .with_websocket("127.0.0.1:0")
        .stop_on_signal()
        .start()?;
    for string in server.device_strings() {
        println!("TELETENSOR_DEVICE={string}");
    }
    server.wait();
    Ok(())
}
