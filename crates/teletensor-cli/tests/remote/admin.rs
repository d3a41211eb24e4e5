//! Running a server for a group.

use std::process::Output;

use teletensor::{DType, Device, ErrorKind, RemoteOptions, Tensor, TokenInfo};
use tensor_testkit::{
    LinkFault, Middlebox, Server, Transport, built, clean_command, error_line, eventually,
};

use crate::{assert_fails, assert_works, file_with};

tensor_testkit::on_every_transport!(a_token_is_added_and_revoked_while_the_server_runs);

fn command(server: &Server, token: &str, words: &str) -> Output {
    let mut command = clean_command(built("teletensor"));
    command.env("TELETENSOR_DEVICE", &server.spec).env("TELETENSOR_TOKEN", token);
    command.args(words.split(' ')).output().unwrap()
}

fn printed(server: &Server, token: &str, words: &str) -> String {
    let output = command(server, token, words);
    assert!(output.status.success(), "{words}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

fn connect(server: &Server, token: &str) -> Result<Device, teletensor::ConnectError> {
    server.options().credential(token).new_session().init()
}

fn a_token_is_added_and_revoked_while_the_server_runs(transport: Transport) {
    let server = Server::with_token(transport, "root", &[]);
    let token = printed(&server, "root", "token add ada --devices 0");
    let listed = printed(&server, "root", "token list");
    assert_eq!(
        Vec::from_iter(listed.split_whitespace().skip(3)),
        ["default", "admin", "all", "ada", "user", "0"]
    );
    let (ada, root) = (connect(&server, &token).unwrap(), server.connect());
    assert_works(&ada);

    assert_eq!(printed(&server, "root", "token revoke ada"), "revoked ada; sessions ended: 1");
    assert_fails(ada.sync(), "an admin has revoked its token");
    assert_eq!(ada.sync().unwrap_err().kind(), ErrorKind::EndedByOperator);
    assert_fails(connect(&server, &token), "did not let this client in");
    assert_works(&root);
}

#[test]
fn a_client_whose_link_is_down_learns_why_its_session_has_ended() {
    let server = Server::with_token(Transport::Ws, "root", &[]);
    let (proxy, admin) =
        (Middlebox::start(server.address(), LinkFault::None), server.host().admin());
    let [ada, bob] = ["ada", "bob"].map(|name| {
        let options: RemoteOptions = proxy.before(&server.spec).parse().unwrap();
        options.credential(admin.add_token(&TokenInfo::new(name)).unwrap()).init().unwrap()
    });
    proxy.set_down(true);
    eventually("both links are down", || {
        server.status().session_list.iter().all(|it| !it.connected)
    });
    assert_eq!(admin.revoke_token("ada"), Ok(1));
    printed(&server, "root", "kill 2");
    eventually("both are gone", || server.status().sessions == 0);
    proxy.set_down(false);
    assert_fails(ada.sync(), "an admin has revoked its token");
    assert_fails(bob.sync(), "ended by an admin");
}

#[test]
fn what_admins_do_outlives_a_restart_and_is_kept_as_hashes() {
    let tokens = file_with("root r00t admin\nold leaked\n");
    let mut server = Server::start(Transport::Ws, &["--token-file", tokens.to_str().unwrap()]);
    let [kept, revoked] =
        ["ada", "bob"].map(|name| printed(&server, "r00t", &format!("token add {name}")));
    printed(&server, "r00t", "token revoke bob");
    printed(&server, "r00t", "token revoke old");
    server.restart();
    assert_works(&connect(&server, &kept).unwrap());
    assert!(connect(&server, &revoked).is_err() && connect(&server, "leaked").is_err());
    let saved = std::fs::read_to_string(server.home().join("tokens.json")).unwrap();
    assert!(saved.contains("ada") && !saved.contains(&kept) && !saved.contains("leaked"));
}

#[test]
fn saved_tokens_of_format_1_open_and_a_later_format_or_a_damaged_file_stops_the_server() {
    // The hashes are those of "secret" and of "gone".
    let [secret, gone] = ["secret", "gone"].map(|token| blake3::hash(token.as_bytes()));
    let first = file_with(format!(
        r#"{{"format":1,"tokens":[{{"name":"ada","admin":true,"devices":[0],"hash":"{secret}"}}],"revoked":["{gone}"]}}"#
    ));
    let server =
        Server::with_token(Transport::Ws, "gone", &["--saved-tokens", first.to_str().unwrap()]);
    assert!(printed(&server, "secret", "token list").ends_with("ada   admin  0"));
    assert!(connect(&server, "gone").is_err());
    for (text, words) in
        [(r#"{"format":2}"#, "format 2"), ("", "damaged"), (r#"{"format":1}"#, "damaged")]
    {
        let file = file_with(text);
        let mut command = Server::command(
            Transport::Ws,
            &["--no-store", "--saved-tokens", file.to_str().unwrap()],
        );
        assert!(
            error_line(&command.env("TELETENSOR_TOKEN", "x").output().unwrap()).contains(words)
        );
    }
}

#[test]
fn only_an_admin_manages_and_each_mistake_is_named() {
    let (server, open) =
        (Server::with_token(Transport::Ws, "root", &[]), Server::start(Transport::Ws, &[]));
    let ada = printed(&server, "root", "token add ada");
    let (own, _other) = (connect(&server, &ada).unwrap(), open.connect());
    for words in ["token add eve --admin", "token list", "token revoke default", "kill 1"] {
        assert!(error_line(&command(&server, &ada, words)).contains("only an admin may"));
        assert!(
            error_line(&command(&server, "wrong", words)).contains("did not let this client in")
        );
        assert!(error_line(&command(&open, "root", words)).contains("has no admin"));
    }
    for (words, cause) in [
        ("token add ada", "already"),
        ("token add ../\x1b[2J", "letters, digits"),
        (&format!("token add {}", "é".repeat(9000)), "1 to 64"),
        ("token add bob --devices 1", "has 1 devices"),
        ("token revoke nobody", "no token \"nobody\""),
        ("token revoke default", "last admin"),
        ("kill 99", "no session 99"),
    ] {
        let line = error_line(&command(&server, "root", words));
        assert!(line.contains(cause) && !line.contains('\x1b'), "{line}");
    }
    assert_works(&own);
    printed(&server, "root", "kill 1");
    assert_eq!(own.sync().unwrap_err().kind(), ErrorKind::EndedByOperator);
}

#[test]
fn status_shows_who_uses_what_and_only_an_admin_sees_other_users() {
    let server = Server::with_token(Transport::Ws, "root", &[]);
    let ada = printed(&server, "root", "token add ada");
    let _idle = server.connect();
    let device = server.options().credential(&*ada).label("night\njob").init().unwrap();
    let x = Tensor::ones([512, 512], DType::F32, &device).unwrap();
    x.matmul(&x).unwrap().sum().unwrap().item::<f32>().unwrap();
    device.sync().unwrap();

    let [idle, busy] = &server.status().session_list[..] else { panic!() };
    assert_eq!(
        (&*busy.token_name, &*busy.label, busy.memory_used_bytes),
        ("ada", "night\\njob", 1 << 20)
    );
    assert!(
        busy.device_seconds > 0.0 && busy.idle_seconds + busy.device_seconds < idle.idle_seconds
    );
    assert!(idle.label.starts_with("remote") && idle.device_seconds == 0.0);
    let (all, own) = (printed(&server, "root", "status"), printed(&server, &ada, "status"));
    assert!(
        all.contains("default") && all.contains("night\\njob") && all.contains("DEVICE TIME"),
        "{all}"
    );
    assert!(
        own.contains("sessions    2") && own.contains("night") && !own.contains("default"),
        "{own}"
    );
}
