//! What keeps a run's work: the lock, signals, closed pipes, and the checks of `--resume`.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tensor_testkit::{DelayProxy, Server, Transport, eventually};

use crate::workdir::{TEXT, Workdir};
use crate::{assert_follows, fixture, tiny};

const SMALL: &str = "--device cpu --length 8 --batch 1";

/// A run that never ends by itself, and is killed if its test fails.
struct Endless(Child);

impl Endless {
    /// Returns once `command` has saved a checkpoint in `out`.
    fn start(workdir: &Workdir, command: &mut Command, out: &str) -> Self {
        let before = workdir.saved_step(out);
        command.args(["--steps", "99999999", "--checkpoint-every", "100"]);
        let run = Self(command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap());
        eventually("there is a checkpoint", || workdir.saved_step(out) > before);
        run
    }

    fn signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.0.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }
}

impl Drop for Endless {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn copy_of(workdir: &Workdir, model: &str, name: &str) -> PathBuf {
    std::fs::create_dir(workdir.path(name)).unwrap();
    for file in tiny(model).read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), workdir.path(name).join(file.file_name())).unwrap();
    }
    workdir.path(name)
}

#[test]
fn a_folder_takes_one_run_at_a_time() {
    let workdir = Workdir::with(TEXT);
    let run = Endless::start(&workdir, &mut workdir.command(&tiny("qwen2"), "out", SMALL), "out");
    for flags in ["", "--resume"] {
        assert!(workdir.refusal(&tiny("qwen2"), "out", flags).contains("is in use by another run"));
    }
    drop(run);
    workdir.losses(
        "qwen2",
        "out",
        &format!("{SMALL} --resume --steps {}", workdir.saved_step("out")),
    );
}

#[test]
fn a_signal_saves_a_checkpoint_that_goes_on_as_an_unbroken_run() {
    let workdir = Workdir::with(TEXT.repeat(9));
    for (name, number, resume) in [("INT", 2, ""), ("TERM", 15, "--resume"), ("HUP", 1, "--resume")]
    {
        // Whatever started the tests may have had SIGHUP ignored.
        let program = workdir.command(&tiny("qwen2"), "cut", &format!("{SMALL} {resume}"));
        let mut command = workdir.wrapped(&["env", "--default-signal=HUP"], &program);
        let mut run = Endless::start(&workdir, &mut command, "cut");
        run.signal(name);
        let log = std::io::read_to_string(run.0.stderr.take().unwrap()).unwrap();
        assert_eq!(run.0.wait().unwrap().signal(), Some(number), "{log}");
        let step = workdir.saved_step("cut");
        let said = format!("after step {step}; the checkpoint of step {step} is kept for --resume");
        assert!(log.contains(&said) && log.contains(&format!("by SIG{name}")), "{log}");
    }
    let flags = format!("{SMALL} --steps {}", workdir.saved_step("cut") + 3);
    let resumed = workdir.losses("qwen2", "cut", &format!("{flags} --resume"));
    assert_eq!(resumed, workdir.losses("qwen2", "whole", &flags));
    assert!(workdir.weights("cut") == workdir.weights("whole"));
}

#[test]
fn under_nohup_a_run_outlives_its_terminal() {
    let workdir = Workdir::with(TEXT);
    let mut command = workdir.wrapped(&["nohup"], &workdir.command(&tiny("qwen2"), "out", SMALL));
    let run = Endless::start(&workdir, &mut command, "out");
    run.signal("HUP");
    let step = workdir.saved_step("out");
    eventually("it goes on", || workdir.saved_step("out") > step + 100);
}

#[test]
fn closed_pipes_do_not_cost_the_model() {
    let workdir = Workdir::with(TEXT);
    let flags = format!("{SMALL} --steps 6 --checkpoint-every 2");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = workdir.command(&tiny("qwen2"), "closed", &flags);
    let status = command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap();
    assert!(matches!(status.code(), Some(0 | 141)), "{status}");
    workdir.losses("qwen2", "open", &flags);
    assert!(workdir.weights("closed") == workdir.weights("open"));
}

/// Over a long link, the many reads of a save make the library print its hint on round trips.
#[test]
fn a_closed_pipe_does_not_cost_the_model_over_a_long_link() {
    let (workdir, server) = (Workdir::with(TEXT), Server::with_token(Transport::Ws, "secret", &[]));
    let far = DelayProxy::start(server.address(), Duration::from_millis(25)).unwrap();
    let flags = format!("--device ws://{} --length 8 --batch 1 --steps 1 --lora", far.address);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = workdir.command(&tiny("qwen2"), "out", &flags);
    command.env("TELETENSOR_TOKEN", "secret").stdout(Stdio::null()).stderr(writer);
    assert!(command.status().unwrap().success());
    assert!(!workdir.weights("out").is_empty());
}

#[test]
fn the_model_is_written_with_the_template_that_it_was_trained_in() {
    let workdir = Workdir::with(TEXT);
    let model = copy_of(&workdir, "qwen2", "model");
    std::fs::create_dir(model.join("additional_chat_templates")).unwrap();
    std::fs::write(model.join("additional_chat_templates/default.jinja"), "first").unwrap();
    let done = workdir.command(&model, "out", &format!("{SMALL} --steps 1")).output().unwrap();
    assert!(done.status.success(), "{done:?}");
    assert_eq!(std::fs::read_to_string(workdir.path("out/chat_template.jinja")).unwrap(), "first");
}

#[test]
fn resume_refuses_another_model_of_equal_shapes_and_takes_a_moved_one() {
    let workdir = Workdir::with(TEXT);
    workdir.losses("qwen2", "out", &format!("{SMALL} --steps 1"));
    let resume = format!("{SMALL} --steps 2 --resume");
    let model = copy_of(&workdir, "qwen2", "model");
    let refusal = |name: &str, change: &dyn Fn(Vec<u8>) -> Vec<u8>| {
        std::fs::write(model.join(name), change(std::fs::read(model.join(name)).unwrap())).unwrap();
        let line = workdir.refusal(&model, "out", &resume);
        std::fs::copy(tiny("qwen2").join(name), model.join(name)).unwrap();
        line
    };
    let line = refusal("model.safetensors", &|mut bytes| {
        *bytes.iter_mut().nth_back(3).unwrap() ^= 1;
        bytes
    });
    assert!(line.contains("--model of weights") && line.contains("fixtures/qwen2"), "{line}");
    let line = refusal("config.json", &|bytes| {
        let mut config: serde_json::Value = serde_json::from_slice(&bytes).unwrap();
        config["rms_norm_eps"] = 0.5.into();
        config.to_string().into()
    });
    assert!(line.contains("--model of configuration"), "{line}");
    assert!(workdir.command(&model, "out", &resume).output().unwrap().status.success());
}

/// The files are from release 0.1.0, after two steps with these flags.
#[test]
fn checkpoints_of_the_first_release_resume() {
    for (name, how) in [("full", ""), ("lora", "--lora 1")] {
        let workdir = Workdir::with(TEXT);
        std::fs::create_dir(workdir.path("old")).unwrap();
        let file = fixture(&format!("checkpoint-{name}.safetensors"));
        std::fs::copy(file, workdir.path("old/checkpoint.safetensors")).unwrap();
        let flags = format!("{SMALL} {how} --learning-rate 0.01 --steps 5");
        let resumed = workdir.losses("gpt2", "old", &format!("{flags} --resume"));
        assert_follows(&resumed, &workdir.losses("gpt2", "new", &flags), 1e-3, name);
    }
}

#[test]
fn the_folder_carries_every_file_of_the_tokenizer() {
    let workdir = Workdir::with(TEXT);
    let model = copy_of(&workdir, "qwen2", "model");
    let template = std::fs::read_to_string(model.join("chat_template.jinja")).unwrap();
    let template = serde_json::json!({ "chat_template": template }).to_string();
    let more = [
        ("added_tokens.json", "{}"),
        ("chat_template.json", &template),
        ("merges.txt", "#version: 0.2\n"),
        ("special_tokens_map.json", "{}"),
        ("vocab.json", "{}"),
    ];
    for (name, content) in more {
        std::fs::write(model.join(name), content).unwrap();
    }
    let output = workdir.command(&model, "out", &format!("{SMALL} --steps 1")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let own = [
        "chat_template.jinja",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ];
    for name in more.map(|(name, _)| name).into_iter().chain(own) {
        let [given, carried] =
            [&model, &workdir.path("out")].map(|it| std::fs::read(it.join(name)).unwrap());
        assert!(given == carried, "{name}");
    }
}
