//! The backend, behind a server process.

use teletensor::{DType, ErrorKind, Tensor};
use tensor_testkit::{Server, Transport, clean_command};

#[test]
fn it_is_served_over_a_socket_and_what_it_lacks_is_refused_at_the_call() {
    let server = Server::from_command(
        &mut clean_command(env!("CARGO_BIN_EXE_abacus-server")),
        Transport::Ws,
    );
    let remote = server.connect();
    assert_eq!(remote.name().unwrap(), "abacus");

    let x = Tensor::from_vec(vec![1f32, 2., 3.], [3], &remote).unwrap();
    let y = (&x * &x + x.full_like(-1).unwrap().neg().unwrap()).unwrap();
    assert_eq!(y.to_vec::<f32>().unwrap(), [2., 5., 10.]);
    assert_eq!(remote.memory().unwrap().used, 24);

    let refusals = [
        (x.exp(), "exp on f32 is not supported by abacus"),
        (Tensor::ones([1], DType::F64, &remote), "full on f64 is not supported by abacus"),
        (Tensor::from_vec(vec![1u8], [1], &remote), "upload on u8 is not supported by abacus"),
    ];
    for (result, message) in refusals {
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains(message), "{error}");
    }
}
