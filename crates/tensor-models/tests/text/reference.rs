//! Asks transformers, in a Python environment that the first run installs in the target folder.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use tensor_models::Tokenizer;

const REQUIREMENTS: &str = include_str!("requirements.txt");
/// Only its templates are wanted, so it comes without its dependencies.
const TRL: &str = "trl==1.20.0";

/// The environment's folder. The package `trl` is in its `data`.
pub static ENVIRONMENT: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("transformers");
    let (stamp, wanted) = (folder.join("installed"), format!("{REQUIREMENTS}{TRL}"));
    if std::fs::read(&stamp).ok().as_deref() != Some(wanted.as_bytes()) {
        let run = |command: &mut Command| {
            let is_done = command.status().is_ok_and(|status| status.success());
            assert!(is_done, "{command:?} failed; these tests need Python 3.10 or later, and pip");
        };
        let pip = ["-m", "pip", "install", "--quiet", "--no-compile"];
        run(Command::new("python3").args(["-m", "venv", "--clear"]).arg(&folder));
        run(python(&folder).args(pip).args(REQUIREMENTS.lines()));
        run(python(&folder)
            .args(pip)
            .args(["--no-deps", TRL, "--target"])
            .arg(folder.join("data")));
        std::fs::write(stamp, wanted).unwrap();
    }
    folder
});

fn python(environment: &Path) -> Command {
    Command::new(environment.join("bin/python"))
}

/// What to do with the tokenizer of a folder.
#[derive(Default, Serialize)]
pub struct Question {
    /// What a failure calls it.
    pub label: String,
    pub folder: PathBuf,
    pub texts: Vec<&'static str>,
    pub ids: Vec<Vec<u32>>,
    /// The JSON of messages, and `add_generation_prompt`.
    pub chats: Vec<(&'static str, bool)>,
}

/// The result for each part of a [`Question`].
#[derive(Deserialize)]
pub struct Answer {
    pub encoded: Vec<Vec<u32>>,
    pub decoded: Vec<String>,
    /// None where the template fails.
    pub chats: Vec<Option<Chat>>,
}

#[derive(Debug, Deserialize, PartialEq)]
pub struct Chat {
    pub text: String,
    /// Of a whole conversation, as for training.
    pub ids: Option<Vec<u32>>,
}

fn ask(questions: &[Question]) -> Vec<Answer> {
    let mut command = python(&ENVIRONMENT);
    command.args(["-c", include_str!("reference.py")]).env("HF_HUB_OFFLINE", "1");
    // Without its bytecode, each import of transformers takes seconds.
    command.env_remove("PYTHONDONTWRITEBYTECODE");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let sent = child.stdin.take().unwrap().write_all(&serde_json::to_vec(questions).unwrap());
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{sent:?}: {}", output.stderr.escape_ascii());
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Asserts that we answer as transformers does, down to which chats fail, and gives its answers.
pub fn assert_same(questions: &[Question]) -> Vec<Answer> {
    let today = jiff::Zoned::now().date();
    let answers = ask(questions);
    assert_eq!(answers.len(), questions.len());
    let mut faults = Vec::new();
    for (question, answer) in questions.iter().zip(&answers) {
        let found = differences(question, answer).unwrap_or_else(|e| vec![format!("{e:#}")]);
        faults.extend(found.first().map(|fault| format!("{}\n    {fault}", question.label)));
    }
    // Templates print the date.
    if jiff::Zoned::now().date() != today {
        return assert_same(questions);
    }
    assert!(faults.is_empty(), "{} differ:\n{}", faults.len(), faults.join("\n"));
    answers
}

fn differences(question: &Question, answer: &Answer) -> anyhow::Result<Vec<String>> {
    let text = Tokenizer::read(&question.folder)?;
    let mut found = Vec::new();
    for (plain, want) in question.texts.iter().zip(&answer.encoded) {
        let got = text.encode(plain)?;
        found.extend((got != *want).then(|| format!("{plain:?} gave {got:?}, not {want:?}")));
    }
    for (ids, want) in question.ids.iter().zip(&answer.decoded) {
        let got = text.decode(ids)?;
        found.extend((got != *want).then(|| format!("{ids:?} gave {got:?}, not {want:?}")));
    }
    for (&(messages, prompts), want) in question.chats.iter().zip(&answer.chats) {
        let messages = serde_json::from_str(messages)?;
        let got = text.render(&messages, prompts).and_then(|rendered| {
            let ids = (!prompts).then(|| text.encode_conversation(&messages)).transpose()?;
            Ok(Chat { text: rendered, ids })
        });
        if got.as_ref().ok() != want.as_ref() {
            found.push(format!("{:?}\nnot {want:?}", got.map_err(|e| format!("{e:#}"))));
        }
    }
    Ok(found)
}
