//! How sessions begin, are shared and end.

use std::collections::HashSet;
use std::io::Write;
use std::net::TcpListener;
use std::time::Duration;

use teletensor::{
    ConnectError, DType, Device, DeviceType, ErrorKind, RemoteHost, RemoteServer, Tensor,
};
use tensor_testkit::{Server, Transport, eventually};

use crate::{assert_works, block_on};

tensor_testkit::on_every_transport!(
    a_device_connected_twice_shares_its_session_until_the_last_handle_goes,
    listing_connects_the_first_device_and_the_others_on_first_use,
    async_connects_work_on_any_executor_and_finish_though_dropped,
    blocking_calls_work_inside_any_tokio_runtime,
    a_full_server_and_a_missing_device_are_told_apart,
    a_signal_ends_the_server_cleanly_and_clients_learn_why,
);

fn a_device_connected_twice_shares_its_session_until_the_last_handle_goes(transport: Transport) {
    let server = Server::start(transport, &[]);
    let (first, second) =
        (server.options().init().unwrap(), server.spec.parse::<Device>().unwrap());
    assert_eq!((&first, server.status().sessions), (&second, 1));
    assert_ne!(first, server.connect());

    let x = Tensor::ones([2], DType::U8, &first).unwrap();
    drop((first, second));
    let read = x.to_vec_async::<u8>();
    drop(x);
    assert_eq!(read.wait().unwrap(), [1, 1]);
    eventually("the session has ended", || server.status().sessions == 0);
    assert_works(&server.options().init().unwrap());
}

fn listing_connects_the_first_device_and_the_others_on_first_use(transport: Transport) {
    let server =
        Server::start(transport, &["--device", "cpu", "--device", "cpu", "--device", "cpu"]);
    let devices = server.host().devices().unwrap();
    assert_eq!((devices.len(), server.status().sessions), (3, 1));
    assert_works(&devices[2]);
    assert_eq!(
        server.status().session_list.iter().map(|session| session.device_index).collect::<Vec<_>>(),
        [0, 2]
    );
    assert_eq!(devices, Device::enumerate(DeviceType::Remote(server.host())));
    assert_eq!(devices[1], server.options().device_index(1).init().unwrap());
}

fn async_connects_work_on_any_executor_and_finish_though_dropped(transport: Transport) {
    fn on_another_thread<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> T {
        std::thread::spawn(|| block_on(future)).join().unwrap()
    }
    let server = Server::start(transport, &["--device", "cpu", "--device", "cpu"]);
    let devices = on_another_thread(server.host().devices_async()).unwrap();
    drop(server.options().device_index(1).init_async());
    eventually("the dropped connect has finished", || server.status().sessions == 2);
    assert_eq!(
        on_another_thread(server.options().device_index(1).init_async()).unwrap(),
        devices[1]
    );
    let x = Tensor::ones([1], DType::U8, &devices[1]).unwrap();
    assert_eq!(on_another_thread(x.to_vec_async::<u8>()).unwrap(), [1]);
}

fn blocking_calls_work_inside_any_tokio_runtime(transport: Transport) {
    let server = Server::start(transport, &[]);
    for mut builder in
        [tokio::runtime::Builder::new_current_thread(), tokio::runtime::Builder::new_multi_thread()]
    {
        let (runtime, options) = (builder.enable_all().build().unwrap(), server.options());
        // More round trips than a task's budget in tokio, without ever yielding.
        let task = runtime.spawn(async {
            let device = options.init().unwrap();
            (0..500).for_each(|_| assert_works(&device));
        });
        runtime.block_on(task).unwrap();
    }
}

fn a_full_server_and_a_missing_device_are_told_apart(transport: Transport) {
    let server = Server::start(transport, &["--max-sessions", "1"]);
    let missing = server.options().device_index(4).init().unwrap_err();
    assert!(matches!(missing, ConnectError::NoSuchDevice { index: 4, count: 1, .. }), "{missing}");
    let _first = server.connect();
    assert!(matches!(server.options().init(), Err(ConnectError::ServerFull { .. })));
}

fn a_signal_ends_the_server_cleanly_and_clients_learn_why(transport: Transport) {
    for signal in ["INT", "TERM"] {
        let mut server = Server::start(transport, &["--drain", "0s"]);
        let x = Tensor::ones([2], DType::U8, &server.connect()).unwrap();
        server.signal(signal);
        assert!(server.wait().success());
        assert_eq!(x.to_vec::<u8>().unwrap_err().kind(), ErrorKind::EndedByOperator);
        assert_eq!(x.neg().unwrap_err().kind(), ErrorKind::EndedByOperator);
    }
}

#[test]
fn a_host_is_a_plain_value_that_opens_nothing_and_hides_its_credential() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("ws://{}", listener.local_addr().unwrap());
    let (host, secured) =
        (RemoteHost::websocket(&url), RemoteHost::websocket(&url).with_credential("hunter2"));
    assert_eq!(
        HashSet::from([host.clone(), RemoteHost::websocket(format!("{url}/")), secured.clone()])
            .len(),
        2
    );
    let shown = format!("{secured:?} {:?}", Device::remote_options(&secured));
    assert!(shown.contains(&url) && !shown.contains("hunter2") && !shown.contains("104, 117"));
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}

#[test]
fn a_server_that_is_down_silent_or_a_stranger_gives_its_own_error() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let options =
        Device::remote_options(&RemoteHost::websocket(listener.local_addr().unwrap().to_string()));
    let silent = options.clone().connect_timeout(Duration::from_millis(50)).init();
    assert!(matches!(silent, Err(ConnectError::TimedOut { .. })), "{silent:?}");

    let web_server = std::thread::spawn(move || {
        let answer = |mut link: std::net::TcpStream| {
            link.write_all(b"HTTP/1.1 200 OK\r\n\r\n").map(|()| link)
        };
        listener.incoming().take(2).map(|link| link.and_then(answer)).collect::<Vec<_>>()
    });
    assert!(options.clone().init().unwrap_err().to_string().contains("no WebSocket there"));
    web_server.join().unwrap();
    assert!(matches!(options.init(), Err(ConnectError::Unreachable { .. })));

    let malformed = Device::remote_options(&RemoteHost::websocket("ws://127.0.0.1:x")).init();
    assert!(matches!(malformed, Err(ConnectError::InvalidConfiguration { .. })));
}

#[test]
fn a_server_runs_as_a_future_and_stops_when_that_is_dropped() {
    let runtime = tokio::runtime::Builder::new_multi_thread().build().unwrap();
    let server = runtime
        .block_on(RemoteServer::new([Device::cpu()]).with_websocket("127.0.0.1:0").start_async())
        .unwrap();
    let device: Device = server.device_strings()[0].parse().unwrap();
    let serving = runtime.spawn(server.wait_async());
    assert_works(&device);
    serving.abort();
    eventually("the session is ended", || {
        device.sync().is_err_and(|error| error.kind() == ErrorKind::EndedByOperator)
    });
    assert!(
        RemoteServer::new([device])
            .serve()
            .unwrap_err()
            .to_string()
            .contains("its own machine's devices")
    );
}
