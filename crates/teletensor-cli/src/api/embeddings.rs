//! `/v1/embeddings`.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use serde::Serialize;
use serde_json::{Value, json};
use teletensor::models::EmbeddingModel;
use tokio::sync::Semaphore;

use super::body::blocking;
use super::error::{ApiError, Result, json_response};
use super::fields::{Fields, Input};
use super::routes::Endpoint;
use crate::loader::Models;

const MAX_INPUTS: usize = 2048;
/// So many inputs are embedded in one turn. Between turns others get theirs, and a client may leave.
const GROUP: usize = 128;
/// More than one, so that the device works while results cross the network.
const TURNS: usize = 4;

/// The requests that run or wait.
pub struct Queue {
    places: Semaphore,
    turns: Arc<Semaphore>,
}

impl Queue {
    pub fn new(max_waiting: usize) -> Self {
        let places = max_waiting.saturating_add(TURNS).min(Semaphore::MAX_PERMITS);
        Self { places: Semaphore::new(places), turns: Arc::new(Semaphore::new(TURNS)) }
    }
}

struct Job {
    models: Arc<Models>,
    name: String,
    inputs: Vec<Vec<u32>>,
    is_base64: bool,
}

#[derive(Serialize)]
struct List<'a> {
    object: &'static str,
    model: &'a str,
    data: Vec<Item>,
    usage: Value,
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Encoded,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Encoded {
    Floats(Vec<f32>),
    Base64(String),
}

pub async fn embed(State(endpoint): State<Arc<Endpoint>>, body: Body) -> Result<Response> {
    let shared = endpoint.clone();
    let job = endpoint.bodies.parse(body, move |request, _| Job::parse(&shared, request)).await?;
    let job = Arc::new(job);
    let queue = &endpoint.embeddings;
    let _place = queue.places.try_acquire().map_err(|_| ApiError::busy("the queue is full"))?;
    let mut vectors = Vec::new();
    for group in job.inputs.chunks(GROUP) {
        let turn = queue.turns.clone().acquire_owned().await.map_err(ApiError::internal)?;
        let models = job.models.clone();
        let group = group.to_vec();
        let embed = move || {
            let _turn = turn;
            let model =
                models.embedding.as_ref().ok_or_else(|| ApiError::internal("no encoder"))?;
            Ok(model.embed_ids(&group)?)
        };
        vectors.extend(blocking(embed).await?);
    }
    blocking(move || job.response(vectors)).await
}

impl Job {
    fn parse(endpoint: &Endpoint, mut request: Fields) -> Result<Self> {
        let models = endpoint.models()?;
        let (model, name) = endpoint.embedding_model(&models, &mut request)?;
        let is_base64 = match request.take::<String>("encoding_format")?.as_deref() {
            None | Some("float") => false,
            Some("base64") => true,
            Some(_) => return Err(request.invalid("encoding_format", "give float or base64")),
        };
        request.only("dimensions", &[json!(model.dimensions())])?;
        request.ignore(&["user"]);
        let inputs = request.inputs("input", MAX_INPUTS, model.vocabulary())?;
        request.finish()?;
        let inputs = inputs.into_iter().enumerate().map(|(index, input)| ids(model, input, index));
        let inputs = inputs.collect::<Result<_>>()?;
        Ok(Self { models, name, inputs, is_base64 })
    }

    fn response(&self, vectors: Vec<Vec<f32>>) -> Result<Response> {
        let item = |(index, vector): (usize, Vec<f32>)| {
            let embedding = if self.is_base64 {
                let bytes = Vec::from_iter(vector.iter().flat_map(|value| value.to_le_bytes()));
                Encoded::Base64(data_encoding::BASE64.encode(&bytes))
            } else {
                Encoded::Floats(vector)
            };
            Item { object: "embedding", index, embedding }
        };
        let tokens: usize = self.inputs.iter().map(Vec::len).sum();
        let list = List {
            object: "list",
            model: &self.name,
            data: vectors.into_iter().enumerate().map(item).collect(),
            usage: json!({ "prompt_tokens": tokens, "total_tokens": tokens }),
        };
        serde_json::to_string(&list).map(json_response).map_err(ApiError::internal)
    }
}

fn ids(model: &EmbeddingModel, input: Input, index: usize) -> Result<Vec<u32>> {
    let field = format!("input[{index}]");
    let context = model.context();
    let ids = match input {
        Input::Text(text) if text.is_empty() => Vec::new(),
        Input::Text(text) => {
            let ids = model.tokenizer().encode_up_to(&text, true, context);
            ids.map_err(|cause| ApiError::invalid(&field, cause))?
        }
        Input::Ids(ids) => ids,
    };
    match ids.len() {
        0 => Err(ApiError::invalid(&field, "it is empty; give some text")),
        tokens if tokens > context => Err(ApiError::too_long(&field, tokens, context)),
        _ => Ok(ids),
    }
}
