//! The program that serves that release's example of a backend.

use teletensor::{DType, ErrorKind, RemoteServer, Result, Tensor};
use tensor_testkit::{Server, Transport, clean_command};

use super::custom_backend;
use crate::assert_fails;

// From examples/custom-backend/src/main.rs:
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
// End.

#[test]
#[ignore = "a helper process, and no test by itself"]
fn abacus_server() -> Result<()> {
    if std::env::var_os("ABACUS_SERVER").is_some() { main() } else { Ok(()) }
}

#[test]
fn its_backend_is_served_and_what_it_lacks_is_refused_at_the_call() -> Result<()> {
    let mut command = clean_command(std::env::current_exe().unwrap());
    command.args(["--ignored", "--nocapture", "--quiet", "abacus_server"]);
    let mut server = Server::from_command(command.env("ABACUS_SERVER", "1"), Transport::Ws);
    let device = server.connect();
    assert_eq!(device.name()?, "abacus");

    let x = Tensor::from_vec(vec![1f32, 2., 3.], [3], &device)?;
    let y = (&x * &x + x.full_like(-1)?.neg()?)?;
    assert_eq!(y.to_vec::<f32>()?, [2., 5., 10.]);
    assert_eq!(x.exp().unwrap_err().kind(), ErrorKind::Unsupported);
    assert_fails(Tensor::ones([1], DType::F64, &device), "not supported by abacus");

    server.signal("INT");
    assert!(server.wait().success());
    Ok(())
}
