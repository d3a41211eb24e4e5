//! The backend, in this process and behind a server process.

use teletensor::Tensor;
use tensor_testkit::{Server, Transport, clean_command, conformance};

#[test]
fn the_core_ops_are_enough_for_the_whole_conformance_suite() {
    let device = custom_backend::device();
    assert_eq!(conformance::run(&device).unwrap(), conformance::count(&device).unwrap());
}

#[test]
fn it_is_served_over_a_socket_and_its_clients_decompose_what_it_lacks() {
    let server = Server::from_command(
        &mut clean_command(env!("CARGO_BIN_EXE_abacus-server")),
        Transport::Ws,
    );
    let remote = server.connect();
    assert_eq!(remote.name().unwrap(), "abacus");

    let x = Tensor::from_vec(vec![7f32; 4], [4], &remote).unwrap();
    let y = x.softmax(0).unwrap();
    assert_eq!(y.to_vec::<f32>().unwrap(), [0.25; 4]);
    assert_eq!(remote.memory().unwrap().used, 32);
}
