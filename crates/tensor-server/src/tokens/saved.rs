//! The file in which a server keeps what its admins have added and revoked.

use std::path::Path;

use serde::{Deserialize, Serialize};
use tensor_ir::Result;
use tensor_platform::files::{file_error, read_text};
use tensor_protocol::TokenInfo;

use super::Token;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Saved {
    format: u32,
    tokens: Vec<SavedToken>,
    /// The hashes of revoked tokens that the operator's own file or variable may still give.
    revoked: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct SavedToken {
    #[serde(flatten)]
    info: TokenInfo,
    hash: String,
}

impl Saved {
    pub fn read(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        if matches!(path.try_exists(), Ok(false)) {
            return Ok(Self { format: FORMAT, tokens: Vec::new(), revoked: Vec::new() });
        }
        let (text, damaged) =
            (read_text(path)?, |e| file_error(path, format_args!("it is damaged: {e}")));
        match serde_json::from_str(&text).map_err(damaged)? {
            Version { format: FORMAT } => serde_json::from_str(&text).map_err(damaged),
            Version { format } => {
                Err(file_error(path, format_args!("it has format {format}; upgrade to read it")))
            }
        }
    }

    pub fn apply(self, tokens: &mut Vec<Token>, path: &Path) -> Result<()> {
        tokens.retain(|token| !self.revoked.contains(&token.hash.to_string()));
        for SavedToken { info, hash } in self.tokens {
            let damaged =
                |_| file_error(path, format_args!("the hash of {:?} is damaged", info.name));
            tokens.push(Token { hash: blake3::Hash::from_hex(hash).map_err(damaged)?, info });
        }
        Ok(())
    }

    pub fn add(&mut self, token: &Token) {
        self.tokens.push(SavedToken { info: token.info.clone(), hash: token.hash.to_string() });
    }

    pub fn revoke(&mut self, token: &Token) {
        let hash = token.hash.to_string();
        match self.tokens.iter().position(|saved| saved.hash == hash) {
            Some(at) => drop(self.tokens.remove(at)),
            None => self.revoked.push(hash),
        }
    }

    /// Reads the file, changes it and replaces it as a whole, while no other server does.
    pub fn change(path: &Path, change: impl FnOnce(&mut Self)) -> Result<()> {
        let folder =
            path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let lock = std::fs::create_dir_all(folder)
            .and_then(|()| std::fs::File::create(path.with_extension("lock")));
        let _lock = lock.and_then(|it| it.lock().map(|()| it)).map_err(|e| file_error(path, e))?;
        let mut saved = Self::read(path)?;
        change(&mut saved);
        let replace = || {
            let draft = tensor_platform::secret_file::draft(path, &serde_json::to_vec(&saved)?)?;
            draft.persist(path).map_err(|e| e.error)
        };
        replace().map_err(|e| file_error(path, e))
    }
}
