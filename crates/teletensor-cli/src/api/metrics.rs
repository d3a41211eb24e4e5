//! `/metrics`, in Prometheus's text format.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use parking_lot::Mutex;
use teletensor::models::LanguageModel;

use super::routes::Endpoint;

/// How many responses have had each status.
#[derive(Default)]
pub struct Responses(Mutex<BTreeMap<u16, u64>>);

impl Responses {
    pub fn count(&self, status: u16) {
        *self.0.lock().entry(status).or_default() += 1;
    }
}

pub async fn report(State(endpoint): State<Arc<Endpoint>>) -> impl IntoResponse {
    let models = endpoint.models().ok();
    let mut text = head("responses_total", "Responses, by their HTTP status.");
    for (status, count) in endpoint.responses.0.lock().iter() {
        text += &format!("teletensor_api_responses_total{{status=\"{status}\"}} {count}\n");
    }
    let mut samples = vec![("ready", "Whether the model is loaded.", u64::from(models.is_some()))];
    if let Some(stats) =
        models.as_ref().and_then(|it| it.language.as_ref()).map(LanguageModel::stats)
    {
        samples.extend([
            ("requests_running", "Requests in the batch.", stats.running as u64),
            ("requests_waiting", "Requests in the queue.", stats.waiting as u64),
            (
                "cache_tokens_used",
                "Tokens of KV cache that requests hold.",
                stats.cache_tokens_used as u64,
            ),
            ("cache_tokens", "Tokens that the KV cache has room for.", stats.cache_tokens as u64),
            ("prompt_tokens_total", "Tokens of prompts.", stats.prompt_tokens),
            (
                "cached_prompt_tokens_total",
                "Those that the prefix cache had.",
                stats.cached_prompt_tokens,
            ),
            ("generated_tokens_total", "Tokens generated.", stats.generated_tokens),
            ("steps_total", "Forward passes.", stats.steps),
            ("preemptions_total", "Requests set back for lack of cache.", stats.preemptions),
        ]);
    }
    for (name, help, value) in samples {
        text += &format!("{}teletensor_api_{name} {value}\n", head(name, help));
    }
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

fn head(name: &str, help: &str) -> String {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    format!("# HELP teletensor_api_{name} {help}\n# TYPE teletensor_api_{name} {kind}\n")
}
