//! A model's layers, split over several servers.

use teletensor::models::unstable::{self, Checkpoint, Generation};
use tensor_testkit::{Server, Transport, error_line, hub_model};

use crate::reference::{SMOL, cases, check};
use crate::tiny::{expected, run};
use crate::{fixture, generate, report};

const MIB: u64 = 1 << 20;

fn device_flags(servers: &[Server]) -> Vec<&str> {
    servers.iter().flat_map(|server| ["--device", &server.spec]).collect()
}

#[test]
fn three_servers_of_mixed_transports_give_the_reference_tokens() {
    use Transport::{Iroh, Relay, Ws, Wss};
    // No two of them could hold the weights.
    for (model, transports, limits) in [
        (SMOL, [Wss, Iroh, Ws], ["120MiB", "100MiB", "100MiB"]),
        ("distilbert/distilgpt2", [Ws, Relay, Wss], ["200MiB", "100MiB", "70MiB"]),
    ] {
        let ways = [(transports[0], "first"), (transports[1], "second"), (transports[2], "third")];
        let servers: [_; 3] = std::array::from_fn(|i| {
            Server::with_token(ways[i].0, ways[i].1, &["--memory-limit", limits[i]])
        });
        let tokens = tempfile::NamedTempFile::new().unwrap();
        let lines = servers
            .iter()
            .zip(ways)
            .map(|(server, (_, token))| format!("{} {token}\n", server.spec));
        std::fs::write(&tokens, String::from_iter(lines)).unwrap();

        let Some(case) = cases(model).pop() else { continue };
        let report = check(
            &case,
            &[&device_flags(&servers)[..], &["--token-file", tokens.path().to_str().unwrap()]]
                .concat(),
        );
        let count = |field: &str| report[field].as_u64().unwrap();
        let steps = case["token_ids"].as_array().unwrap().len() as u64;
        assert!(
            count("moves_between_servers") >= 3 * steps && count("moves_through_client") == 0,
            "{report}"
        );
        // Less than one token's activations came back for each step, beside the upload's credit.
        assert!(count("bytes_received") < 200 * steps + count("bytes_sent") / 32_000, "{report}");
        let weights = hub_model(model).unwrap().join("model.safetensors").metadata().unwrap().len();
        assert!(count("bytes_sent") < weights + 2 * MIB, "no weight went to two servers");
    }
}

#[test]
fn each_server_holds_only_its_share() {
    let servers = [(); 3].map(|()| Server::start(Transport::Ws, &[]));
    let devices = servers.each_ref().map(Server::connect);
    let open = || Checkpoint::open(&fixture("llama3")).unwrap();
    let generation =
        Generation { prompt: &[5], max_tokens: 1, context: 128, temperature: 0.0, stop: &[] };
    let held = |split: &[f64]| {
        let placements = unstable::split(&open(), &generation, &devices, split).unwrap();
        let _model = open().load_split(&placements).unwrap();
        devices.each_ref().map(|device| device.memory().unwrap().used)
    };
    let ([whole, ..], [first, second, third], [ends, _, two_layers]) =
        (held(&[1., 0., 0.]), held(&[1., 1., 1.]), held(&[0., 1., 2.]));
    let layer = two_layers - third;
    assert_eq!((first, second, whole), (ends + layer, third, ends + 3 * layer));
    // Besides its layer, a server has only the rotary frequencies.
    assert!(third - layer < 100, "{third} bytes for a layer of {layer}");
}

#[test]
fn any_split_gives_the_same_tokens() {
    let servers = [(); 2].map(|()| Server::start(Transport::Ws, &[]));
    for (name, split) in [("llama3", "0,1"), ("llama3", "2,1"), ("qwen2", "1,0"), ("gpt2", "1,1")] {
        let flags =
            [&device_flags(&servers)[..], &["--split", split, "--max-tokens", "12"]].concat();
        assert_eq!(run(name, &fixture(name), &flags)["token_ids"], expected(name)["token_ids"]);
    }
}

#[test]
fn a_model_that_does_not_fit_is_among_the_servers_errors_with_its_token_and_both_sizes() {
    let server = Server::with_token(Transport::Ws, "secret", &["--memory-limit", "1KiB"]);
    let mut command = generate(fixture("llama3"), &["--device", &server.spec, "--prompt", "x"]);
    error_line(&command.env("TELETENSOR_TOKEN", "secret").output().unwrap());
    let listed = &server.status().recent_errors[0];
    assert_eq!((&*listed.token_name, &*listed.label), ("default", "generate"));
    assert!(listed.message.contains("KiB are needed, and 1.00 KiB of"), "{}", listed.message);
}

#[test]
fn what_cannot_fit_is_refused_before_anything_is_uploaded() {
    let servers =
        ["64MiB", "1KiB"].map(|limit| Server::start(Transport::Ws, &["--memory-limit", limit]));
    let other_name = servers[0].spec.replace("127.0.0.1", "localhost");
    let cases: [(&[Server], &[&str], &str); 6] = [
        (&servers[1..], &[], "the model does not fit"),
        (&servers, &["--split", "1,1"], "may allocate 1.00 KiB"),
        (&servers, &["--split", "1,1,1"], "--split has 3 numbers, for 2 devices"),
        (&servers, &["--context", "129"], "past the model's own, 128"),
        (&servers, &["--context", "5"], "the context of 5"),
        (&servers, &["--device", &other_name], "given twice"),
    ];
    for (servers, flags, words) in cases {
        let line = error_line(
            &generate(fixture("llama3"), &device_flags(servers))
                .args(flags)
                .args(["--prompt", "x"])
                .output()
                .unwrap(),
        );
        assert!(line.contains(words), "{line}");
    }
    assert!(
        servers
            .iter()
            .map(Server::status)
            .all(|status| status.ops == 0 && status.bytes_received < 1000)
    );
    // By itself, it leaves out the server that has no room.
    let flags = [&device_flags(&servers)[..], &["--max-tokens", "12"]].concat();
    assert_eq!(
        run("llama3", &fixture("llama3"), &flags)["token_ids"],
        expected("llama3")["token_ids"]
    );
}

#[test]
fn a_profile_of_a_split_model_has_each_server_and_changes_no_token() {
    let servers = [(); 2].map(|()| Server::start(Transport::Ws, &[]));
    let folder = tempfile::tempdir().unwrap();
    let (model, trace) = (fixture("llama3"), folder.path().join("trace.json"));
    let flags = [&device_flags(&servers)[..], &["--max-tokens", "4", "--split", "1,1"]].concat();
    let profiled = report(generate(&model, &flags).arg("--profile").arg(&trace));
    assert_eq!(profiled["token_ids"], report(&mut generate(&model, &flags))["token_ids"]);
    let trace = crate::read_json(&trace);
    for server in [1, 2] {
        let mut events = trace["traceEvents"].as_array().unwrap().iter();
        assert!(events.any(|it| it["pid"] == server && it["name"] == "attention"));
    }
    let refused = generate(&model, &flags).arg("--profile").arg(folder.path()).output().unwrap();
    assert!(tensor_testkit::error_line(&refused).contains("cannot write the profile"));
}
