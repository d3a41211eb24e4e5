//! Named workers, and each of their options.

use std::path::Path;

use teletensor::{DType, Device, ErrorKind, RpcOptions, Tensor, TensorChannel, TokenFile, Workers};
use tempfile::TempDir;
use tensor_testkit::{Server, Transport, clean_command};

use crate::moves::moves;
use crate::{assert_fails, assert_works, file_with, spellings};

tensor_testkit::on_every_transport!(
    a_device_map_places_a_tensor_each_way_and_a_missing_entry_is_named
);

fn listed_in(path: &Path) -> RpcOptions {
    let mut options = RpcOptions::default();
    options.set_init_method(&format!("file://{}", path.display())).unwrap();
    options
}

/// The workers `left` and `right`, with two devices each, announced into a folder.
fn pair(transport: Transport, arguments: &[&str]) -> (RpcOptions, [Server; 2], TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let common =
        ["--device", "cpu", "--device", "cpu", "--announce", folder.path().to_str().unwrap()];
    let servers = ["left", "right"].map(|name| {
        Server::start(transport, &[&common[..], &["--name", name], arguments].concat())
    });
    let mut options = listed_in(folder.path());
    options.set_transports(teletensor::Transport::of(&servers[0].spec)).unwrap();
    (options, servers, folder)
}

fn ones() -> Tensor {
    Tensor::ones([3], DType::I32, &Device::cpu()).unwrap()
}

fn a_device_map_places_a_tensor_each_way_and_a_missing_entry_is_named(transport: Transport) {
    let (mut options, _servers, _folder) = pair(transport, &[]);
    options.set_device_map("left", [("cpu", 1)]).unwrap();
    let workers = Workers::init(&options).unwrap();
    let on_left = workers.send(&ones(), "left").unwrap().add(1).unwrap();
    assert_eq!(on_left.device(), workers.device("left", "1").unwrap());
    let on_right = workers.send(&on_left, "right").unwrap().add(1).unwrap();
    assert_eq!(on_right.device(), workers.device("right", "0").unwrap());
    for (tensor, value) in [(on_left, 2), (on_right, 3)] {
        let back = workers.receive(&tensor).unwrap();
        assert_eq!((back.device(), back.to_vec::<i32>().unwrap()), (Device::cpu(), vec![value; 3]));
    }
    let unmapped = ones().to_device(&workers.device("left", "0").unwrap()).unwrap();
    assert_fails(
        workers.receive(&unmapped),
        "worker left: its device map has no entry to its device 0",
    );
    assert_fails(workers.send(&ones(), "middle"), r#"no worker "middle", only ["left", "right"]"#);
    assert_fails(
        Workers::init(options.set_device_map("right", [("cpu", "cuda:1")]).unwrap()),
        "worker right: it has no device cuda:1",
    );
}

#[test]
fn a_setter_refuses_a_bad_value_and_changes_nothing() {
    let mut options = RpcOptions::default();
    assert_eq!(
        (options.num_worker_threads(), options.rpc_timeout(), &*options.init_method()),
        (16, 60.0, "env://")
    );
    options.set_device_map("a", [("cuda:0", "cuda:1")]).unwrap();
    options.set_device_map("a", [("1", "0"), ("cuda:0", "cuda:1")]).unwrap();
    assert_eq!(
        format!("{:?}", options.device_maps()),
        r#"{"a": {"cuda:0": "cuda:1", "wgpu:1": "0"}}"#
    );
    assert_eq!(options.devices(), ["wgpu:1", "cuda:0"]);
    options.set_devices(["cuda:0", "1", "wgpu:2"]).unwrap();

    let before = format!("{options:?}");
    assert_fails(options.set_num_worker_threads(0), "positive");
    [-1.0, f64::NAN]
        .into_iter()
        .for_each(|seconds| assert_fails(options.set_rpc_timeout(seconds), "from 0 up"));
    assert_fails(options.set_init_method("tcp://box:1"), "neither env:// nor file://");
    assert_fails(
        options.set_device_map("a", [("2", "5"), ("cuda:0", "3")]),
        "cuda:0 maps to cuda:1 already",
    );
    assert_fails(options.set_device_map("a", [("2", "cuda:1")]), "one-to-one");
    assert_fails(
        options.set_device_map("b", [("3", "0")]),
        "wgpu:3 is not among the devices that take part",
    );
    assert_fails(options.set_device_map("b", [("tpu", "0")]), "names no device");
    assert_fails(options.set_devices(["cuda:0", "1", "cpu"]), "cpu is no accelerator");
    assert_fails(options.set_devices(["cuda:0"]), "wgpu:1 is not among");
    assert_fails(options.set_transports([]), "at least one");
    assert_fails(options.set_channels([]), "at least one");
    assert_eq!(format!("{options:?}"), before);
}

#[test]
fn rpc_timeout_bounds_connects_reads_and_syncs_and_the_threads_bound_transfers() {
    let (mut options, [left, _right], _folder) = pair(Transport::Ws, &[]);
    let patient = Workers::init(options.set_rpc_timeout(0.0).unwrap()).unwrap();
    options.set_num_worker_threads(2).unwrap().set_rpc_timeout(1.0).unwrap();
    let workers = Workers::init(&options).unwrap();
    left.signal("STOP");
    let unbounded = patient.send(&ones(), "left").unwrap().to_vec_async::<i32>();
    let waiting = std::thread::spawn(|| unbounded.wait());

    // A move that is stuck takes one place, and those that have arrived take none.
    let first = workers.send(&ones(), "left").unwrap();
    (0..5).for_each(|_| workers.send(&ones(), "right").unwrap().device().sync().unwrap());
    let sent = [first, workers.send(&ones(), "left").unwrap()];
    let late = [
        workers.send(&ones(), "left").map(drop),
        sent[0].to_vec::<i32>().map(drop),
        sent[0].device().sync(),
        Workers::init(&options).map(drop),
    ];
    assert_eq!(late.map(|result| result.unwrap_err().kind()), [ErrorKind::TimedOut; 4]);
    left.signal("CONT");
    assert_eq!(waiting.join().unwrap().unwrap(), [1; 3]);
}

#[test]
fn transports_are_tried_in_their_order() {
    use teletensor::Transport::{Iroh, WebSocket};
    let (mut options, [left, _right], _folder) = pair(Transport::Iroh, &[]);
    for (order, scheme) in [([WebSocket, Iroh], "ws://"), ([Iroh, WebSocket], "iroh://")] {
        let workers = Workers::init(options.set_transports(order).unwrap()).unwrap();
        assert!(workers.device("left", "cpu").unwrap().to_string().starts_with(scheme));
    }
    let list = file_with(format!("[workers]\nleft = ['ws://127.0.0.1:1', '{}']", left.spec));
    assert_works(&Workers::init(&listed_in(&list)).unwrap().device("left", "0").unwrap());
    assert_fails(
        Workers::init(listed_in(&list).set_transports([WebSocket]).unwrap()),
        "worker left: cannot reach",
    );
}

#[test]
fn channels_are_tried_in_their_order() {
    use TensorChannel::{Direct, ThroughClient};
    for (peers, channels, expected) in [
        ("any", &[Direct, ThroughClient][..], Some([0, 1, 0])),
        ("any", &[ThroughClient, Direct], Some([0, 0, 1])),
        ("none", &[Direct, ThroughClient], Some([0, 0, 1])),
        ("none", &[Direct], None),
    ] {
        let (mut options, _servers, _folder) = pair(Transport::Ws, &["--peers", peers]);
        let workers =
            Workers::init(options.set_channels(channels.iter().copied()).unwrap()).unwrap();
        let moved = workers.send(&workers.send(&ones(), "left").unwrap(), "right").unwrap();
        match expected {
            Some(counts) => assert_eq!(
                (moved.to_vec::<i32>().unwrap(), moves(&moved.device())),
                (vec![1; 3], counts)
            ),
            None => assert_fails(moved.to_vec::<i32>(), "does not let this server dial"),
        }
    }
}

#[test]
fn a_server_that_stops_withdraws_its_announcement() {
    let (options, [mut left, _right], _folder) = pair(Transport::Ws, &[]);
    left.signal("TERM");
    left.wait();
    assert_eq!(Vec::from_iter(Workers::init(&options).unwrap().names()), ["right"]);
}

#[test]
fn a_list_reads_the_same_however_it_is_saved_and_a_mistake_is_named_by_its_line() {
    let server = Server::with_token(Transport::Ws, "secret", &[]);
    let tokens = TokenFile::read(file_with("secret")).unwrap();
    for text in spellings(&format!("# the lab\n[workers]\nbox = \"{}\"\n", server.spec)) {
        let list = file_with(text);
        assert_works(
            &Workers::init(listed_in(&list).set_tokens(tokens.clone()))
                .unwrap()
                .device("box", "cpu")
                .unwrap(),
        );
    }
    for (text, words) in [
        ("[workers]\n", "lists no worker"),
        ("[worker]\n", "line 1: unknown field `worker`"),
        ("[workers]\n\nbox = ws://box:1\n", "line 3: "),
        ("[workers]\nbox = 'ws://box:x'\n", "line 2: worker box: the address"),
        ("[workers]\nbox = 3\n", "line 2: write a line"),
        ("version = 2\n[workers]\n", "newer release"),
    ] {
        assert_fails(Workers::init(&listed_in(&file_with(text))), words);
    }
}

/// The client that the next test starts, since a test cannot safely set its own environment.
#[test]
#[ignore = "a helper process, and no test by itself"]
fn client_of_the_environment() {
    println!(
        "{:?}",
        Workers::init(&RpcOptions::default())
            .map(|workers| Vec::from_iter(workers.names()).join("+"))
    );
}

#[test]
fn by_default_the_environment_lists_the_workers() {
    let [a, b] = [Transport::Wss, Transport::Iroh].map(|transport| Server::start(transport, &[]));
    for (list, words) in [
        (format!("\u{feff} a = {} ,b={}\r\n", a.spec, b.spec), r#"Ok("a+b")"#),
        (format!("a={},{}", a.spec, b.spec), "TELETENSOR_WORKERS, entry 2: write NAME=SPEC"),
        (String::new(), "TELETENSOR_WORKERS lists no worker"),
    ] {
        let mut client = clean_command(std::env::current_exe().unwrap());
        client
            .args(["--ignored", "--nocapture", "client_of_the_environment"])
            .env("TELETENSOR_WORKERS", list);
        let said = String::from_utf8(client.output().unwrap().stdout).unwrap();
        assert!(said.contains(words), "{said}");
    }
}
