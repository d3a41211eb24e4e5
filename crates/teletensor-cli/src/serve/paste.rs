//! The lines that a server prints for a person to paste where a client needs its token.

use std::io::IsTerminal;
use std::path::PathBuf;

use teletensor::Credential;

/// What to say of a token that ends with this run. It is also in `file`.
pub fn run_token(token: &Credential, file: Option<PathBuf>) -> String {
    let who =
        "Only your own programs on this machine get in. A browser, a tunnel or another user needs";
    match file {
        _ if !others_may_read_output() => {
            let token = String::from_utf8_lossy(token.expose());
            format!("\n{who} this run's token:\nTELETENSOR_TOKEN={token}\n")
        }
        Some(file) => format!("{who} the token in {}.\n", file.display()),
        None => "No client can learn the token; set TELETENSOR_TOKEN for the server.\n".into(),
    }
}

/// Whether standard output is a log: systemd's, Slurm's, or a file that other users can open.
pub fn others_may_read_output() -> bool {
    let is_managed =
        ["JOURNAL_STREAM", "SLURM_JOB_ID"].iter().any(|it| std::env::var_os(it).is_some());
    !std::io::stdout().is_terminal() && (is_managed || output_is_a_shared_file())
}

#[cfg(unix)]
fn output_is_a_shared_file() -> bool {
    use std::os::unix::fs::PermissionsExt;
    use std::path::Path;

    let Ok(file) = std::fs::canonicalize("/dev/stdout") else { return false };
    let allows = |path: &Path, bits: u32| {
        path.metadata().is_ok_and(|it| it.permissions().mode() & bits != 0)
    };
    file.is_file() && allows(&file, 0o044) && file.ancestors().skip(1).all(|it| allows(it, 0o011))
}

/// A user's folders on Windows are closed to others from the start.
#[cfg(not(unix))]
fn output_is_a_shared_file() -> bool {
    false
}

/// A token that the server has made for itself, and the file that keeps it.
pub struct MadeToken(pub Credential, pub PathBuf);

impl MadeToken {
    /// For each device string, a line for each kind of shell: the client's may not be ours.
    pub fn how_to_connect<'a>(&self, strings: impl Iterator<Item = &'a String>) -> String {
        let (Self(token, path), strings) = (self, Vec::from_iter(strings));
        if strings.is_empty() || others_may_read_output() {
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
