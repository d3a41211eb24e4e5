//! A checkpoint that a server's operator has published.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use tensor_ir::{Error, ErrorKind, Result, printable};
use tensor_protocol::{Block, Message};
use tensor_router::{Pending, RunnerClient, wait};
use tensor_store::WeightData;
use tensor_store::catalogue::{Catalogue, FILE_LIMIT, Item, NAME_LEN, damaged, is_file_name};

use crate::RemoteStore;
use crate::weights::NATIVE_ONLY;

/// A checkpoint in a server's store. Its weights load there without crossing the link.
#[derive(Clone)]
pub struct Published {
    client: RunnerClient,
    name: Arc<str>,
    tensors: BTreeMap<String, WeightData>,
    files: BTreeMap<String, WeightData>,
}

impl RemoteStore<'_> {
    /// The checkpoint that is published to this session's token as `name`, if there is one.
    pub fn published(&self, name: &str) -> Result<Option<Published>> {
        let json = if name.len() > NAME_LEN {
            Vec::new()
        } else {
            wait(self.ask(name, None), NATIVE_ONLY)?
        };
        if json.is_empty() {
            return Ok(None);
        }
        let Catalogue { tensors, files } =
            serde_json::from_slice(&json).map_err(|_| damaged(name))?;
        let name: Arc<str> = name.into();
        let weights = |items: BTreeMap<String, Item>| {
            let weights =
                items.into_iter().map(|(key, item)| Some((printable(&key), item.weight(&name)?)));
            weights.collect::<Option<BTreeMap<_, _>>>().ok_or_else(|| damaged(&name))
        };
        let (tensors, files) = (weights(tensors)?, weights(files)?);
        if !files.iter().all(|(file, data)| is_file_name(file) && data.bytes() <= FILE_LIMIT) {
            return Err(damaged(&name));
        }
        Ok(Some(Published { client: self.client.clone(), name, tensors, files }))
    }

    fn ask(&self, name: &str, block: Option<Block>) -> Pending<Vec<u8>> {
        let question = |request| Message::Published { request, name: name.into(), block };
        self.client.ask(Vec::new(), |reply| self.session.ask(reply, question))
    }
}

impl Published {
    /// Every tensor with its name, in the order of the names.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &WeightData)> {
        self.tensors.iter().map(|(name, weight)| (name.as_str(), weight))
    }

    /// The small files beside them, such as `config.json`. Each is a plain name, with no folder.
    pub fn file_names(&self) -> impl Iterator<Item = &str> {
        self.files.keys().map(String::as_str)
    }

    /// Fetches one of those files.
    pub fn read(&self, file: &str) -> Result<Vec<u8>> {
        let missing = || Error::new(ErrorKind::Io, format!("{:?} has no file {file:?}", self.name));
        let (data, store) =
            self.files.get(file).zip(RemoteStore::of(&self.client)?).ok_or_else(missing)?;
        let ask = |(_, block)| (block, store.ask(&self.name, Some(block)));
        let (asked, mut bytes) =
            (Vec::from_iter(super::weights::blocks(data)?.map(ask)), Vec::new());
        for (block, answer) in asked {
            let piece = wait(answer, NATIVE_ONLY)?;
            if Block::of(&piece) != block {
                return Err(damaged(&self.name));
            }
            bytes.extend(piece);
        }
        Ok(bytes)
    }
}

impl fmt::Debug for Published {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Published({:?} on {})", self.name, self.client)
    }
}
