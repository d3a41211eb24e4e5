//! `serve --http`, and the log.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::Value;
use teletensor::{
    CpuOptions, DType, Device, Error, ErrorKind, RemoteServer, ServerStatus, Tensor, WeightData,
};
use tensor_testkit::{Server, Transport, clean_command, eventually, has_program};

use crate::{assert_works, file_with};

/// The status and the body of the answer to a request with these headers.
fn get(address: &str, path: &str, headers: &[(&str, &str)]) -> (u16, String) {
    let agent = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build();
    let request = agent.new_agent().get(format!("http://{address}{path}"));
    let mut answer =
        headers.iter().fold(request, |it, (name, value)| it.header(*name, *value)).call().unwrap();
    (answer.status().as_u16(), answer.body_mut().read_to_string().unwrap())
}

fn get_as(address: &str, path: &str, token: &str) -> (u16, String) {
    get(address, path, &[("Authorization", &format!("Bearer {token}"))])
}

fn fail_a_read(device: &Device, index: i32) {
    let far = Tensor::from_vec(vec![index], [1], device).unwrap();
    let row = Tensor::ones([2], DType::F32, device).unwrap().index_select(0, &far).unwrap();
    row.to_vec::<f32>().unwrap_err();
}

#[test]
fn all_but_health_and_the_empty_page_needs_a_token() {
    let (_server, address) = Server::with_page(Transport::Ws, "secret", &[]);
    assert_eq!(get(&address, "/healthz", &[]), (200, "ok\n".into()));
    for path in ["/", "/page.js", "/page.css"] {
        assert_eq!(get(&address, path, &[]).0, 200, "{path}");
    }
    for path in ["/status.json", "/metrics"] {
        assert_eq!(get(&address, path, &[]).0, 401, "{path}");
        assert_eq!(get(&address, &format!("{path}?token=secret"), &[]).0, 401, "{path}");
        assert_eq!(get_as(&address, path, "wrong").0, 401, "{path}");
        assert_eq!(get_as(&address, path, "secret").0, 200, "{path}");
        // The base64 of `me:secret`.
        assert_eq!(get(&address, path, &[("Authorization", "Basic bWU6c2VjcmV0")]).0, 200);
    }
    assert_eq!(get_as(&address, "/nothing", "secret").0, 404);
}

#[test]
fn only_an_admin_sees_other_users() {
    let tokens = file_with("root r00t admin\nann ann-1\nb\"o\\b bob-1\n");
    let (server, address) =
        Server::with_page(Transport::Ws, "r00t", &["--token-file", tokens.to_str().unwrap()]);
    let open = |token: &str| {
        server.options().credential(token).label(format!("job of {token}")).init().unwrap()
    };
    let (ann, bob) = (open("ann-1"), open("bob-1"));
    for (device, index) in [(&ann, 71), (&ann, 71), (&bob, 82)] {
        fail_a_read(device, index);
    }
    server.options().credential("wrong").init().unwrap_err();

    let seen_by = |token| {
        serde_json::from_str::<ServerStatus>(&get_as(&address, "/status.json", token).1).unwrap()
    };
    let (own, all) = (seen_by("ann-1"), seen_by("r00t"));
    assert_eq!((own.sessions, own.session_list.len(), all.session_list.len()), (2, 1, 2));
    assert_eq!((own.errors, own.recent_errors.len(), all.recent_errors.len()), (4, 1, 3));
    assert!(own.recent_errors[0].message.contains("71") && own.recent_errors[0].count == 2);
    assert_eq!(
        all.recent_errors[0].message,
        "127.0.0.1 was refused: its token is missing or wrong"
    );

    let bobs = r#"teletensor_token_sessions{token="b\"o\\b"} 1"#;
    let (own, all) =
        (get_as(&address, "/metrics", "ann-1").1, get_as(&address, "/metrics", "r00t").1);
    assert!(
        own.contains("\nteletensor_sessions 2\n") && own.contains("{token=\"ann\"} 1"),
        "{own}"
    );
    assert!(all.contains(bobs) && !own.contains(bobs), "{all}");
    if has_program("promtool") {
        let mut check = clean_command("promtool");
        let mut check = check.args(["check", "metrics"]).stdin(Stdio::piped()).spawn().unwrap();
        check.stdin.take().unwrap().write_all(all.as_bytes()).unwrap();
        assert!(check.wait().unwrap().success());
    }
}

#[test]
fn weights_that_a_tokens_sessions_share_are_in_its_metric_once() {
    let (server, address) = Server::with_page(Transport::Ws, "secret", &[]);
    let weight = [WeightData::new([4 << 20], DType::U8, |_, _| Ok(())).unwrap()];
    let _held = [server.connect(), server.connect()].map(|device| {
        let loaded = Tensor::from_weights(&weight, DType::U8, &device).unwrap();
        device.sync().map(|()| loaded).unwrap()
    });
    let metrics = get_as(&address, "/metrics", "secret").1;
    assert!(metrics.contains("token_memory_used_bytes{token=\"default\"} 4194304\n"), "{metrics}");
}

#[test]
fn a_good_token_on_a_device_that_it_may_not_use_is_listed_as_that() {
    let tokens = file_with("root r00t admin\nann ann-1 devices=1\n");
    let server =
        Server::with_token(Transport::Ws, "r00t", &["--token-file", tokens.to_str().unwrap()]);
    server.options().credential("ann-1").label("job").init().unwrap_err();
    let error = &server.status().recent_errors[0];
    assert_eq!(error.message, "127.0.0.1 was refused: its token may not use device 0");
    assert_eq!((&*error.token_name, &*error.label), ("ann", "job"));
}

#[test]
fn a_load_that_does_not_fit_is_one_error_with_a_count_a_label_and_sizes_in_mib() {
    let server = Server::start(Transport::Ws, &["--memory-limit", "2MiB"]);
    let device = server.options().label("loader").init().unwrap();
    for mib in 3..8 {
        let weight = WeightData::new([mib << 20], DType::U8, |_, _| Ok(())).unwrap();
        let loaded = Tensor::from_weights(&[weight], DType::U8, &device);
        loaded.and_then(|it| it.to_vec::<u8>()).unwrap_err();
    }
    let errors = server.status().recent_errors;
    assert_eq!((errors.len(), &*errors[0].label), (1, "loader"), "{errors:?}");
    assert!(errors[0].count >= 5);
    let message = &errors[0].message;
    assert!(message.contains("3.00 MiB") && message.contains("2.00 MiB"), "{message}");
}

#[test]
fn errors_are_kept_within_a_bound_and_a_goodbye_is_none() {
    let server = Server::with_token(Transport::Ws, "secret", &[]);
    assert_works(&server.connect());
    server.options().credential("wrong").init().unwrap_err();
    eventually("the session has ended", || server.status().sessions == 0);
    let device = server.connect();
    (100..300).for_each(|index| fail_a_read(&device, index));
    let status = server.status();
    assert_eq!((status.errors, status.recent_errors.len()), (201, 50));
    assert!(status.recent_errors[49].message.contains("refused"));
    assert!(status.recent_errors[0].message.contains("299"));
}

#[test]
fn an_open_server_on_loopback_answers_to_no_foreign_name() {
    let (_server, address) = Server::with_page(Transport::Ws, "", &["--open"]);
    for (host, status) in [("localhost:1", 200), ("[::1]:1", 200), ("example.org:1", 403)] {
        assert_eq!(get(&address, "/status.json", &[("Host", host)]).0, status, "{host}");
    }
}

#[test]
fn a_request_that_is_malformed_long_or_never_sent_holds_up_no_other() {
    let (_server, address) = Server::with_page(Transport::Ws, "secret", &[]);
    let mut silent = TcpStream::connect(&address).unwrap();
    let long = format!("GET / HTTP/1.1\r\nX: {}", "x".repeat((16 << 10) - 19));
    for (request, status) in
        [("\0\r\n\r\n", "400"), ("PUT / HTTP/1.1\r\n\r\n", "405"), (&long, "431")]
    {
        let (mut socket, mut answer) = (TcpStream::connect(&address).unwrap(), [0; 12]);
        socket.write_all(request.as_bytes()).and_then(|()| socket.read_exact(&mut answer)).unwrap();
        assert_eq!(&answer[9..], status.as_bytes());
    }
    assert_eq!(get(&address, "/healthz", &[]).0, 200);
    assert_eq!(silent.read(&mut [0]).unwrap(), 0);
}

#[cfg(unix)]
#[test]
fn a_draining_server_is_not_healthy() {
    let (server, address) = Server::with_page(Transport::Ws, "secret", &[]);
    let _session = server.connect();
    server.signal("TERM");
    eventually("it says so", || get(&address, "/healthz", &[]) == (503, "draining\n".into()));
}

#[test]
fn a_server_is_not_healthy_while_one_of_its_devices_is_lost() {
    let is_lost = Arc::new(AtomicBool::new(false));
    let seen = is_lost.clone();
    let check = move || match seen.load(Ordering::SeqCst) {
        true => Err(Error::new(ErrorKind::Internal, "the driver has crashed")),
        false => Ok(()),
    };
    let cpu = || CpuOptions::default().threads(1).build();
    let losable = cpu().with_health(check).core_only();
    let losable = losable.limited(losable.budget().clone(), 1000);
    let devices = [Device::from_backend("steady", cpu()), Device::from_backend("losable", losable)];
    let server = RemoteServer::new(devices).open_to_anyone().with_websocket("127.0.0.1:0");
    let server = server.with_http("127.0.0.1:0").start().unwrap();
    let address = server.http_addr().unwrap().to_string();

    assert_eq!(get(&address, "/healthz", &[]), (200, "ok\n".into()));
    is_lost.store(true, Ordering::SeqCst);
    assert_eq!(get(&address, "/healthz", &[]), (503, "losable: the driver has crashed\n".into()));
    is_lost.store(false, Ordering::SeqCst);
    assert_eq!(get(&address, "/healthz", &[]), (200, "ok\n".into()));
}

#[test]
fn a_label_stays_text_in_either_form_of_the_log() {
    let label = "one\n{\"level\":\"ERROR\"}\u{1b}[2J";
    let (json, _) = Server::with_page(Transport::Ws, "secret", &[]);
    let text = Server::start(Transport::Ws, &[]);
    let _sessions = [&json, &text].map(|it| it.options().label(label).init().unwrap());
    let has_logged = |log: String| log.contains("session opened") && log.ends_with('\n');
    eventually("both have logged it", || has_logged(json.log()) && has_logged(text.log()));
    let lines: Vec<Value> =
        json.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let opened = lines.iter().find(|line| line["message"] == "session opened").unwrap();
    assert_eq!(opened["label"], r#"one\n{"level":"ERROR"}\u{1b}[2J"#);
    assert!(lines.iter().all(|line| line["level"] == "INFO") && !json.log().contains("secret"));
    assert!(text.log().lines().all(|line| line.contains(" INFO ") && !line.contains('\u{1b}')));
    assert!(text.log().contains("label=\"one"));
}
