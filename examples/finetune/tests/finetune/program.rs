//! The program, on the tiny models.

use std::process::Stdio;

use teletensor::models::Tokenizer;
use teletensor::models::unstable::Checkpoint;
use teletensor::{CpuOptions, Device, Tensor};
use tensor_testkit::{LinkFault, Middlebox, Server, Transport, built, clean_command, eventually};

use crate::workdir::{TEXT, Workdir, losses};
use crate::{assert_follows, tiny};

#[test]
fn the_saved_model_is_the_trained_one_after_full_and_lora_training() {
    for (model, how) in
        ["llama3", "qwen2", "gpt2"].into_iter().flat_map(|model| [(model, ""), (model, "--lora 4")])
    {
        // The text is one sequence, so each step has the same batch.
        let (workdir, flags) =
            (Workdir::with(TEXT), format!("{how} --batch 1 --learning-rate 0.01 --steps"));
        let losses = workdir.losses(model, "longer", &format!("{flags} 13"));
        workdir.losses(model, "out", &format!("{flags} 5"));
        // The learning rate is the checkpoint's.
        workdir.losses(model, "out", &format!("{how} --batch 1 --resume --steps 12"));
        assert!(losses[12] < losses[0] - 0.5, "{model} {how}: {losses:?}");

        let (out, device) = (workdir.path("out"), Device::cpu_with(&CpuOptions::default()));
        let ids = Tokenizer::read(&out).unwrap().encode_plain(TEXT).unwrap();
        let ids = Tensor::from_slice(&ids, [1, ids.len()], &device).unwrap();
        let loss = Checkpoint::open(&out)
            .unwrap()
            .load(&device)
            .unwrap()
            .loss(&ids)
            .unwrap()
            .item()
            .unwrap();
        assert_follows(&[loss], &losses[12..], 1e-4, &format!("{model} {how}, saved"));
        let mut generate = clean_command(built("generate"));
        assert!(
            generate
                .arg("--model")
                .arg(&out)
                .args(["--prompt", "the", "--max-tokens", "2"])
                .output()
                .unwrap()
                .status
                .success()
        );
        let curve = std::fs::read_to_string(out.join("loss.svg")).unwrap();
        assert_eq!((&curve[..4], curve.matches(',').count()), ("<svg", 12));
    }
}

#[test]
fn two_servers_follow_one_with_half_the_batch_each_or_half_the_layers() {
    let (workdir, servers) = (
        Workdir::with(TEXT.repeat(9)),
        [Transport::Ws, Transport::Wss].map(|it| Server::start(it, &[])),
    );
    let flags = format!("--steps 20 --learning-rate 0.001 --device {}", servers[0].spec);
    let one = workdir.losses("llama3", "one", &flags);
    for (out, how) in [("batch", ""), ("layers", "--split 1,1")] {
        let report =
            workdir.report("llama3", out, &format!("{flags} --device {} {how}", servers[1].spec));
        assert_follows(&losses(&report), &one, 1e-4, out);
        assert!(
            report["moves_between_servers"].as_u64().unwrap() >= 80
                && report["moves_through_client"] == 0,
            "{report}"
        );
        // What has come back is the checkpoint and the model, and no gradient.
        let size = |name| workdir.path(out).join(name).metadata().unwrap().len();
        assert!(
            report["bytes_received"].as_u64().unwrap()
                < size("checkpoint.safetensors") + 2 * size("model.safetensors"),
            "{report}"
        );
    }
}

#[test]
fn a_run_that_is_killed_again_and_again_ends_with_the_weights_of_one_that_was_not() {
    for how in ["", "--lora"] {
        let (workdir, flags) = (
            Workdir::with(TEXT.repeat(9)),
            format!("{how} --device cpu --length 8 --checkpoint-every 1"),
        );
        // Most of such a step is its save, so that is where the kills land.
        for round in 0..6 {
            let (before, resume) =
                (workdir.saved_step("cut"), if round > 0 { "--resume" } else { "" });
            let mut child = workdir
                .command(&tiny("llama3"), "cut", &format!("{flags} --steps 9999 {resume}"))
                .stderr(Stdio::null())
                .spawn()
                .unwrap();
            eventually("a new checkpoint is there", || workdir.saved_step("cut") > before);
            child.kill().and_then(|()| child.wait()).unwrap();
            assert!(workdir.saved_step("cut") > before);
        }
        let flags = format!("{flags} --steps {}", workdir.saved_step("cut") + 3);
        assert_eq!(
            workdir.losses("llama3", "cut", &format!("{flags} --resume")),
            workdir.losses("llama3", "whole", &flags)
        );
        assert!(workdir.weights("cut") == workdir.weights("whole"));
        assert_eq!(
            workdir.path("cut").read_dir().unwrap().count(),
            workdir.path("whole").read_dir().unwrap().count()
        );
    }
}

#[test]
fn a_loss_that_is_no_number_or_a_poisoned_tensor_stops_the_run_and_keeps_the_checkpoint() {
    let workdir = Workdir::with(TEXT.repeat(9));
    workdir.losses("gpt2", "out", "--steps 2");
    // The weights and the optimizer fit, and the activations do not.
    let limit = workdir.path("out/checkpoint.safetensors").metadata().unwrap().len() * 2;
    let small = Server::start(Transport::Ws, &["--memory-limit", &limit.to_string()]);
    for (flags, cause) in [
        ("--learning-rate 1000000".to_owned(), "the loss is NaN"),
        (format!("--device {}", small.spec), "out of memory"),
    ] {
        let line = workdir.refusal(&tiny("gpt2"), "out", &format!("--resume --steps 40 {flags}"));
        assert!(
            line.contains(cause) && line.contains("the checkpoint of step 2 is kept"),
            "{line}"
        );
    }
    assert_eq!(
        workdir.losses("gpt2", "out", "--resume --steps 4"),
        workdir.losses("gpt2", "other", "--steps 4")
    );

    // However often it saves, the checkpoint that is left gives a loss.
    let mut diverging = workdir.command(
        &tiny("gpt2"),
        "out",
        "--resume --steps 40 --learning-rate 1000000 --checkpoint-every 1",
    );
    assert!(!diverging.output().unwrap().status.success());
    workdir.losses(
        "gpt2",
        "out",
        &format!("--resume --learning-rate 0 --steps {}", workdir.saved_step("out") + 1),
    );
}

#[test]
fn a_lora_run_saves_in_little_memory_and_goes_on_only_with_its_own_model() {
    let (workdir, server) =
        (Workdir::with(TEXT), Server::start(Transport::Ws, &["--memory-limit", "140000"]));
    let flags = format!("--lora 1 --batch 1 --length 2 --device {} --steps 3", server.spec);
    workdir.losses("llama3", "out", &flags);
    assert!(
        workdir
            .refusal(&workdir.path("out"), "out", &format!("{flags} --resume"))
            .contains("from a run with --model of weights")
    );
}

#[test]
fn a_text_from_windows_trains_as_a_clean_one_does() {
    let windows = format!("\u{feff}{}", TEXT.replace('\n', "\r\n"));
    let wide: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let [clean, windows, wide] = [TEXT.as_bytes(), windows.as_bytes(), &wide]
        .map(|text| Workdir::with(text).losses("qwen2", "out", "--steps 3"));
    assert!(clean == windows && clean == wide);
}

#[test]
fn each_bad_input_is_one_line_and_overwrites_nothing() {
    let texts: [(&[u8], _); 4] = [
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"hi", "is too short"),
        (b"caf\xe9", "not text in UTF-8"),
        (b"PK\x03\0", "not text"),
    ];
    for (text, cause) in texts {
        assert!(Workdir::with(text).refusal(&tiny("qwen2"), "out", "").contains(cause), "{cause}");
    }
    let workdir = Workdir::with(TEXT);
    workdir.losses("llama3", "out", "--steps 2");
    let weights = workdir.weights("out");
    for (model, out, flags, cause) in [
        ("llama3", "out", "", "holds an earlier run"),
        ("llama3", "text", "", "is a file"),
        ("llama3", "new", "--resume", "has no checkpoint.safetensors"),
        ("llama3", "new", "--length 129", "past the model's context"),
        ("llama3", "out", "--resume --steps 1", "at step 2, past --steps 1"),
        ("llama3", "out", "--resume --batch 2", "with --batch 4, and this one has 2"),
        ("llama3", "out", "--resume --lora", "with --lora none"),
        ("qwen2", "out", "--resume", "from a run with --model of weights"),
    ] {
        let line = workdir.refusal(&tiny(model), out, flags);
        assert!(line.contains(cause), "{line}");
    }
    std::fs::remove_file(workdir.path("out/checkpoint.safetensors")).unwrap();
    assert!(
        workdir.refusal(&workdir.path("out"), "out", "").contains("give another --out")
            && workdir.weights("out") == weights
    );
}

#[test]
fn a_run_whose_link_is_cut_again_and_again_ends_with_the_same_weights() {
    let (workdir, server) = (Workdir::with(TEXT.repeat(9)), Server::start(Transport::Ws, &[]));
    let proxy = Middlebox::start(server.address(), LinkFault::ResetAfter(750_000));
    let flags =
        |spec: &str| format!("--steps 100 --checkpoint-every 20 --length 16 --device {spec}");
    let cut = workdir.report("llama3", "cut", &flags(&proxy.before(&server.spec)));
    assert!(cut["reconnects"].as_u64().unwrap() >= 2, "{cut}");
    assert_eq!(losses(&cut), workdir.losses("llama3", "whole", &flags(&server.spec)));
    assert!(workdir.weights("cut") == workdir.weights("whole"));
}

#[test]
fn a_run_goes_on_from_its_checkpoint_after_a_crash_and_after_a_drain() {
    let (workdir, mut server) = (Workdir::with(TEXT.repeat(9)), Server::start(Transport::Ws, &[]));
    let flags = format!(
        "--steps 200 --checkpoint-every 10 --length 16 --lora --json --device {}",
        server.spec
    );
    let mut run = workdir.command(&tiny("llama3"), "troubled", &flags);
    let run = run.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    eventually("there is a checkpoint", || workdir.saved_step("troubled") >= 10);
    server.restart();
    let step = workdir.saved_step("troubled");
    eventually("it goes on", || workdir.saved_step("troubled") > step + 10);
    server.signal("TERM");
    assert!(server.wait().success());
    server.restart();

    let output = run.wait_with_output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && log.contains("session lost") && log.contains("is shutting down"),
        "{log}"
    );
    let expected = workdir.losses("llama3", "calm", &flags.replace("--json", ""));
    assert_eq!(losses(&serde_json::from_slice(&output.stdout).unwrap()), expected);
    assert!(workdir.weights("troubled") == workdir.weights("calm"));
}

#[test]
fn a_published_model_trains_as_its_folder_does() {
    let (workdir, server) = (Workdir::with(TEXT), Server::start(Transport::Ws, &[]));
    let mut add = clean_command(built("teletensor"));
    add.env("TELETENSOR_HOME", server.home())
        .args(["store", "add", "--name", "tiny"])
        .arg(tiny("qwen2"));
    assert!(add.output().unwrap().status.success());
    let flags = format!("--steps 3 --device {}", server.spec);
    assert!(workdir.command("tiny".as_ref(), "named", &flags).output().unwrap().status.success());
    workdir.losses("qwen2", "folder", &flags);
    assert!(workdir.weights("named") == workdir.weights("folder"));
}
