//! The file of tokens that an operator writes.

use std::path::Path;

use tensor_comm::token_file;
use tensor_ir::Result;
use tensor_platform::files::read_text;
use tensor_protocol::TokenInfo;

use super::TokenAuthorizer;

impl TokenAuthorizer {
    /// Reads a file that is one token, an admin's; or whose lines are `NAME TOKEN`, and after that
    /// optionally `admin` and `devices=0,2`.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let (text, mut all) = (read_text(path.as_ref())?, Self::default());
        let lines = token_file::lines(path.as_ref(), &text)?;
        for line in &lines {
            let form = || {
                line.error("write NAME TOKEN, NAME TOKEN admin or NAME TOKEN devices=0,2; a token alone must be all of the file")
            };
            // Taking a name or a limit for a token would let in whoever guesses it.
            let is_mark = |(index, word): &(usize, &&str)| *index >= 2 && **word == "admin";
            let (marks, rest): (Vec<_>, Vec<_>) = line.words.iter().enumerate().partition(is_mark);
            let rest: Vec<&str> = rest.into_iter().map(|(_, word)| *word).collect();
            let (words, limit) =
                rest.split_at(rest.iter().take_while(|word| !is_limit(word)).count());
            let (name, token) = match *words {
                [token] if limit.is_empty() && line.is_bare && lines.len() == 1 => {
                    ("default", line.token(token)?)
                }
                [server, _] if server.contains(':') => return Err(line.error(
                    "it names a server, as a client's token file does; a server's has NAME TOKEN",
                )),
                [_, "admin"] => return Err(form()),
                [name, token] => (name, line.token(token)?),
                _ => return Err(form()),
            };
            let indices = |list: &str| {
                list.trim_start_matches('=')
                    .split([',', ' '])
                    .filter(|it| !it.is_empty())
                    .map(|index| index.parse().ok())
                    .collect()
            };
            let devices: Option<Option<Vec<usize>>> =
                (!limit.is_empty()).then(|| indices(limit.join(" ").strip_prefix("devices")?));
            let devices = devices
                .map(|list| list.filter(|list| !list.is_empty()).ok_or_else(form))
                .transpose()?;
            if all
                .tokens
                .get_mut()
                .iter()
                .any(|known| known.info.name == name || known.hash == blake3::hash(token.expose()))
            {
                return Err(line.error(
                    "an earlier line has the same name or the same token; give each its own",
                ));
            }
            let mut info = TokenInfo::new(name);
            info.admin = words.len() == 1 || !marks.is_empty();
            info.devices = devices;
            all = all.with_token(info, token);
        }
        Ok(all)
    }
}

fn is_limit(word: &str) -> bool {
    matches!(word.split('=').next(), Some("devices" | "device"))
}
