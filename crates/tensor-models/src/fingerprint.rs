//! Tells one model from another, wherever each lies. Checkpoints hold these texts.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::Value;

use crate::files;
use crate::hub::ADAPTER_CONFIG;
use crate::source::Source;

/// The keys of a configuration that say only how it was saved.
const PROVENANCE: [&str; 8] = [
    "_name_or_path",
    "base_model_name_or_path",
    "dtype",
    "peft_version",
    "revision",
    "torch_dtype",
    "transformers_version",
    "use_cache",
];

impl Source {
    /// What tells its weights from any others.
    pub fn weights_fingerprint(&self) -> Result<String> {
        let mut hasher = blake3::Hasher::new();
        for (name, stored) in self.weights()?.iter() {
            if let Ok(data) = stored.data() {
                hasher.update(name.as_bytes()).update(&data.fingerprint()?);
            }
        }
        Ok(format!("of weights {:.12}", hasher.finalize().to_hex()))
    }

    /// What tells its configuration from another, under which the same weights compute something else.
    pub fn config_fingerprint(&self) -> Result<String> {
        let mut hasher = blake3::Hasher::new();
        for name in ["config.json", ADAPTER_CONFIG] {
            let mut json: BTreeMap<String, Value> =
                files::optional_json(&self.folder().join(name))?;
            json.retain(|key, _| !PROVENANCE.contains(&key.as_str()));
            json.values_mut().for_each(Value::sort_all_objects);
            hasher.update(&serde_json::to_vec(&json)?);
        }
        Ok(format!("of configuration {:.12}", hasher.finalize().to_hex()))
    }
}
