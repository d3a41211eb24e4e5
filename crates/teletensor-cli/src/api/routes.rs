//! The paths, and what their handlers share.

use std::sync::Arc;
use std::time::SystemTime;

use axum::Router;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::{Method, StatusCode, Uri};
use axum::response::Response;
use axum::routing::{get, post};
use serde_json::{Value, json};
use teletensor::models::{EmbeddingModel, LanguageModel};
use tensor_program::SamplingFlags;

use super::body::Bodies;
use super::embeddings::Queue;
use super::error::{ApiError, Result, json_response};
use super::fields::Fields;
use super::guard::{self, Guard};
use super::metrics::{self, Responses};
use super::{Arguments, completions, embeddings};
use crate::loader::{self, Loader, Models};

pub struct Endpoint {
    pub guard: Guard,
    pub bodies: Bodies,
    pub embeddings: Queue,
    pub responses: Responses,
    pub sampling: SamplingFlags,
    /// How many choices can be running or waiting.
    pub places: usize,
    /// What requests call MODEL, and then any `--embedding-model`.
    names: Vec<String>,
    started: u64,
    loader: Loader,
}

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

impl Endpoint {
    pub fn new(arguments: &Arguments, guard: Guard, loader: Loader) -> Self {
        let mut names = vec![arguments.model_name().to_owned()];
        names.extend(arguments.embedding_model.clone());
        Self {
            guard,
            bodies: Bodies::default(),
            embeddings: Queue::new(arguments.max_queue),
            responses: Responses::default(),
            sampling: arguments.sampling.clone(),
            places: arguments.max_batch.saturating_add(arguments.max_queue),
            names,
            started: now(),
            loader,
        }
    }

    pub fn models(&self) -> Result<Arc<Models>> {
        match &*self.loader.borrow() {
            loader::State::Ready(models) => Ok(models.clone()),
            loader::State::Loading => Err(ApiError::unavailable("it is being loaded")),
            loader::State::Down(cause) | loader::State::Ended(cause) => {
                Err(ApiError::unavailable(cause))
            }
        }
    }

    /// The language model and its name, if the request asks for that one or for none.
    pub fn language_model<'a>(
        &self,
        models: &'a Models,
        request: &mut Fields,
    ) -> Result<(&'a LanguageModel, String)> {
        let name = self.requested_name(request, 0)?;
        match &models.language {
            Some(model) if name == self.names[0] => Ok((model, name)),
            _ => {
                Err(ApiError::invalid("model", "it is an encoder, and only serves /v1/embeddings"))
            }
        }
    }

    /// As [`language_model`](Self::language_model), for the encoder.
    pub fn embedding_model<'a>(
        &self,
        models: &'a Models,
        request: &mut Fields,
    ) -> Result<(&'a EmbeddingModel, String)> {
        let last = self.names.len() - 1;
        let name = self.requested_name(request, last)?;
        match &models.embedding {
            Some(model) if name == self.names[last] => Ok((model, name)),
            _ => Err(ApiError::invalid(
                "model",
                "it gives no embeddings; ask for an encoder, which --embedding-model adds",
            )),
        }
    }

    fn requested_name(&self, request: &mut Fields, default: usize) -> Result<String> {
        let name = request.take("model")?.unwrap_or_else(|| self.names[default].clone());
        self.check_name(&name)?;
        Ok(name)
    }

    fn check_name(&self, name: &str) -> Result<()> {
        if self.names.iter().any(|known| known == name) {
            return Ok(());
        }
        let message = format!("there is no model {name:.200}; ask for {}", self.names.join(" or "));
        Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message).with_param("model"))
    }

    fn describe(&self, name: &str) -> Value {
        json!({ "id": name, "object": "model", "created": self.started, "owned_by": "teletensor" })
    }
}

pub fn router(endpoint: Arc<Endpoint>) -> Router {
    Router::new()
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/v1/chat/completions", post(completions::chat))
        .route("/v1/completions", post(completions::text))
        .route("/v1/embeddings", post(embeddings::embed))
        .route("/healthz", get(health))
        .route("/metrics", get(metrics::report))
        .fallback(unknown_path)
        .method_not_allowed_fallback(wrong_method)
        .layer(axum::middleware::from_fn_with_state(endpoint.clone(), guard::check))
        .with_state(endpoint)
}

async fn models(State(endpoint): State<Arc<Endpoint>>) -> Response {
    let all = Vec::from_iter(endpoint.names.iter().map(|name| endpoint.describe(name)));
    json_response(json!({ "object": "list", "data": all }).to_string())
}

async fn model(
    State(endpoint): State<Arc<Endpoint>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Response> {
    let Path(name) = name.map_err(|rejection| ApiError::invalid("model", rejection))?;
    endpoint.check_name(&name)?;
    Ok(json_response(endpoint.describe(&name).to_string()))
}

/// It needs no key, so it does not say which server is missing.
async fn health(State(endpoint): State<Arc<Endpoint>>) -> Result<&'static str> {
    endpoint.models().map(|_| "ok\n").map_err(|_| ApiError::unavailable("it is not loaded"))
}

async fn unknown_path(uri: Uri) -> ApiError {
    let known = "/v1/models, /v1/chat/completions, /v1/completions and /v1/embeddings";
    let message = format!("there is no path {:.200}; there are {known}", uri.path());
    ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message)
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{:.200} does not take {method}; see the header Allow", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
}
