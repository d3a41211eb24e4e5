//! The lines that a server prints for a person to paste on another machine.

use std::io::IsTerminal;
use std::path::PathBuf;

use teletensor::Credential;

/// A token that the server has made for itself, and the file that keeps it.
pub struct MadeToken(pub Credential, pub PathBuf);

impl MadeToken {
    /// For each device string, a line for each kind of shell: the client's may not be ours.
    pub fn how_to_connect<'a>(&self, strings: impl Iterator<Item = &'a String>) -> String {
        let (Self(token, path), strings) = (self, Vec::from_iter(strings));
        // Under systemd and Slurm, standard output is a log.
        let is_log =
            ["JOURNAL_STREAM", "SLURM_JOB_ID"].iter().any(|it| std::env::var_os(it).is_some());
        if strings.is_empty() || (is_log && !std::io::stdout().is_terminal()) {
            return format!("Clients need the token in {}.\n", path.display());
        }
        let token = String::from_utf8_lossy(token.expose());
        let lines = |line: fn(&str, &str) -> String| {
            let whole = |string: &&String| {
                let features =
                    if string.starts_with("iroh") { " --features remote-iroh" } else { "" };
                format!("  {} cargo run --release -p generate{features}\n", line(&token, string))
            };
            String::from_iter(strings.iter().map(whole))
        };
        format!(
            "\nClients need the token that {} keeps. In a checkout on another machine, paste:\n{}or, in PowerShell:\n{}A program of your own takes the same two variables.\n",
            path.display(),
            lines(posix),
            lines(powershell)
        )
    }
}

fn posix(token: &str, device: &str) -> String {
    let token = match token.chars().all(|it| it.is_ascii_alphanumeric()) {
        true => token.to_owned(),
        false => format!("'{}'", token.replace('\'', r"'\''")),
    };
    format!("TELETENSOR_TOKEN={token} TELETENSOR_DEVICE='{device}'")
}

fn powershell(token: &str, device: &str) -> String {
    let token = token.replace('\'', "''");
    format!("$env:TELETENSOR_TOKEN='{token}'; $env:TELETENSOR_DEVICE='{device}';")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_that_a_person_has_edited_stays_one_word_in_each_shell() {
        assert_eq!(
            posix("it's$x", "wss://a:1?pin=0"),
            r"TELETENSOR_TOKEN='it'\''s$x' TELETENSOR_DEVICE='wss://a:1?pin=0'"
        );
        assert_eq!(
            powershell("it's$x", "ws://a:1"),
            "$env:TELETENSOR_TOKEN='it''s$x'; $env:TELETENSOR_DEVICE='ws://a:1';"
        );
    }
}
