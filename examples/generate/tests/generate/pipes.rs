//! A prompt that is piped in, and readers that have gone.

use std::io::Write;
use std::process::{Output, Stdio};

use serde_json::Value;
use tensor_testkit::{built, clean_command, error_line};

use crate::tiny::expected;
use crate::{fixture, generate, report};

const FLAGS: [&str; 5] = ["--device", "cpu", "--max-tokens", "1", "--json"];

fn piped(bytes: &[u8], flags: &[&str]) -> Output {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(bytes).unwrap();
    drop(writer);
    generate(fixture("qwen2"), &FLAGS).args(flags).stdin(reader).output().unwrap()
}

fn prompt_ids(output: &Output) -> Value {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["prompt_ids"].clone()
}

fn closed() -> Stdio {
    std::io::pipe().unwrap().1.into()
}

#[test]
fn what_is_piped_in_is_the_prompt_unless_one_is_given() {
    let want = expected("qwen2");
    let question = want["prompt"].as_str().unwrap();
    let asked = piped(format!("{question}\n").as_bytes(), &[]);
    assert_eq!(prompt_ids(&asked), want["prompt_ids"]);
    assert!(asked.stderr.is_empty());
    let from_windows = piped(format!("\u{feff}{question}\r\n").as_bytes(), &["--raw"]);
    assert_eq!(prompt_ids(&from_windows), want["raw_prompt_ids"]);
    assert_eq!(prompt_ids(&piped(b"other", &["--prompt", question])), want["prompt_ids"]);

    assert!(error_line(&piped(b"\xe9t\xe9", &[])).contains("the piped prompt: it is not text"));
    assert!(error_line(&piped(b" \n", &[])).contains("the prompt is empty"));
}

#[test]
fn an_empty_or_silent_input_gets_the_default_question_and_is_told_so() {
    let question = "Explain in two sentences why the sky is blue.";
    let want = report(generate(fixture("qwen2"), &FLAGS[..4]).args(["--prompt", question]));
    let (silent, _writer) = std::io::pipe().unwrap();
    for input in [Stdio::null(), silent.into()] {
        let output = generate(fixture("qwen2"), &FLAGS).stdin(input).output().unwrap();
        assert_eq!(prompt_ids(&output), want["prompt_ids"]);
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(said.contains("--prompt") && said.contains(question), "{said}");
    }
}

#[test]
fn a_closed_output_ends_generate_quietly_and_a_closed_log_costs_no_answer() {
    let command = |flags: &[&str]| generate(fixture("qwen2"), &[&FLAGS[..4], flags].concat());
    for flags in [&["--prompt", "x"][..], &["--prompt", "x", "--json"]] {
        let output = command(flags).stdout(closed()).output().unwrap();
        assert_eq!((output.status.code(), &output.stderr[..]), (Some(141), &[][..]));
    }
    let unlogged = command(&[]).stderr(closed()).output().unwrap();
    assert!(unlogged.status.success());
    assert_eq!(unlogged.stdout, command(&[]).output().unwrap().stdout);
    assert_eq!(command(&["--prompt", ""]).stderr(closed()).status().unwrap().code(), Some(1));
}

#[test]
fn a_closed_output_ends_the_teletensor_command_quietly() {
    let home = tempfile::tempdir().unwrap();
    for words in [&["completions", "bash"][..], &["store", "list"], &["devices"]] {
        let mut command = clean_command(built("teletensor"));
        command.env("TELETENSOR_HOME", home.path()).args(words).stdout(closed());
        let output = command.output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(141) && !said.contains("error"), "{words:?}: {said}");
    }
}
