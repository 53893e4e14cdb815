//! Stands in for GCS where the emulator does not: paging, preconditions, rate limits, tokens and
//! faults. The unit tests include this file too, so it uses nothing else of the support code.

use std::collections::{BTreeMap, HashMap};
use std::net::TcpListener;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use actix_web::http::StatusCode;
use actix_web::{App, HttpRequest, HttpResponse, HttpServer, web};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

pub const BUCKET: &str = "the-bucket";
pub const ACCESS_TOKEN: &str = "the-access-token";

#[derive(Clone, Debug)]
pub struct StoredObject {
    pub content: Vec<u8>,
    /// The custom metadata `dshTaskList`.
    pub summary: Option<String>,
    /// The metadata that the upload sent.
    pub description: Value,
    generation: u64,
    written_at: Option<Instant>,
}

#[derive(Default)]
pub struct MockState {
    pub objects: BTreeMap<String, StoredObject>,
    /// Resumable uploads by id: their metadata, and what has arrived.
    pub uploads: HashMap<String, (Value, Vec<u8>)>,
    generations: u64,

    pub page_size: usize,
    /// A second write to an object within a second gets 429.
    pub limits_writes: bool,
    pub needs_token: bool,
    /// Raising it voids the tokens that were given out.
    pub revocations: usize,
    /// The status to answer every request with.
    pub fault: Option<u16>,
    /// A write to an object with this in its name gets 403.
    pub refuses: Option<&'static str>,
    /// So many writes are stored, and then answered with 503.
    pub lost_answers: usize,
    /// Only so much of a chunk is stored, and it is answered with 503.
    pub cuts_chunks_at: Option<usize>,
    /// A request with this in its body is never answered.
    pub hangs_on: Option<String>,

    pub requests: usize,
    pub faulted: usize,
    pub throttled: usize,
    pub failed_preconditions: usize,
    pub listings: usize,
    /// The names of the objects whose content was fetched.
    pub downloads: Vec<String>,
    /// How much of each chunk was stored.
    pub chunks: Vec<usize>,
    /// The signed claims for which a token was given.
    pub assertions: Vec<String>,
}

pub struct MockGcs {
    pub url: String,
    state: Arc<Mutex<MockState>>,
}

impl MockGcs {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state = MockState { page_size: 1000, limits_writes: true, ..MockState::default() };
        let mock = Self { url, state: Arc::new(Mutex::new(state)) };
        let state = web::Data::from(mock.state.clone());
        let app = move || {
            let app = App::new().app_data(state.clone());
            app.app_data(web::PayloadConfig::new(64 << 20)).default_service(web::to(handle))
        };
        let serve = async {
            HttpServer::new(app).workers(1).disable_signals().listen(listener).unwrap().run().await
        };
        std::thread::spawn(move || actix::System::new().block_on(serve));
        mock
    }

    pub fn state(&self) -> MutexGuard<'_, MockState> {
        self.state.lock().unwrap()
    }

    pub fn set_outage(&self, is_down: bool) {
        self.state().fault = is_down.then_some(503);
    }

    pub fn names(&self) -> Vec<String> {
        self.state().objects.keys().cloned().collect()
    }

    pub fn object(&self, name: &str) -> Option<StoredObject> {
        self.state().objects.get(name).cloned()
    }

    /// Writes as another program would have, some time ago.
    pub fn insert(&self, name: &str, content: Vec<u8>, summary: Option<String>) {
        let description = json!({"name": name, "metadata": {"dshTaskList": summary}});
        self.state().store(description, content, None);
    }
}

type Parameters = HashMap<String, String>;

async fn handle(
    request: HttpRequest,
    query: web::Query<Parameters>,
    body: web::Bytes,
    state: web::Data<Mutex<MockState>>,
) -> HttpResponse {
    let hangs_on = state.lock().unwrap().hangs_on.clone();
    if hangs_on.is_some_and(|text| find(&body, text.as_bytes()).is_some()) {
        return std::future::pending().await;
    }
    state.lock().unwrap().answer(&request, &query, &body)
}

impl MockState {
    fn answer(&mut self, request: &HttpRequest, query: &Parameters, body: &[u8]) -> HttpResponse {
        let header = |name| request.headers().get(name).map_or("", |value| value.to_str().unwrap());
        let token = format!("{ACCESS_TOKEN}-{}", self.revocations);
        self.requests += 1;
        if let Some(status) = self.fault {
            self.faulted += 1;
            return refusal(status);
        }
        if request.path() == "/token" {
            let mut form: Parameters = url::form_urlencoded::parse(body).into_owned().collect();
            self.assertions.push(form.remove("assertion").unwrap());
            return HttpResponse::Ok().json(json!({"access_token": token, "expires_in": 3600}));
        }
        if let Some(id) = query.get("upload_id") {
            return self.take_chunk(id, header("content-range"), body);
        }
        if self.needs_token && header("authorization") != format!("Bearer {token}") {
            return refusal(401);
        }
        let objects = format!("/storage/v1/b/{BUCKET}/o");
        let Some((api, rest)) = request.path().split_once(&objects) else { return refusal(404) };
        let upload_type = query.get("uploadType").map(String::as_str);
        match (request.method().as_str(), api, rest.strip_prefix('/'), upload_type) {
            ("POST", "/upload", None, Some("multipart")) => {
                let (description, content) = split_multipart(header("content-type"), body);
                self.write(description, content, query)
            }
            ("POST", "/upload", None, Some("resumable")) => {
                let id = uuid::Uuid::new_v4().to_string();
                let session = format!("http://{}{}&upload_id={id}", header("host"), request.uri());
                self.uploads.insert(id, (serde_json::from_slice(body).unwrap(), Vec::new()));
                HttpResponse::Ok().insert_header(("location", session)).finish()
            }
            ("GET", "", None, None) => self.list(query),
            (method, "", Some(name), None) if !name.contains('/') => {
                let name = percent_encoding::percent_decode_str(name).decode_utf8_lossy();
                match method {
                    "GET" => self.read(&name, query),
                    "DELETE" if self.objects.remove(&*name).is_some() => {
                        HttpResponse::NoContent().finish()
                    }
                    _ => refusal(404),
                }
            }
            _ => refusal(400),
        }
    }

    fn read(&mut self, name: &str, query: &Parameters) -> HttpResponse {
        let Some(object) = self.object(name) else { return refusal(404) };
        if !self.meets_precondition(name, query) {
            return refusal(412);
        }
        if query.get("alt").is_none_or(|alt| alt != "media") {
            return HttpResponse::Ok().json(resource(name, &object));
        }
        self.downloads.push(name.to_owned());
        HttpResponse::Ok().body(object.content)
    }

    /// Like GCS, it pages before it applies the glob, so a page may be short or empty.
    fn list(&mut self, query: &Parameters) -> HttpResponse {
        self.listings += 1;
        let glob = globset::GlobBuilder::new(query.get("matchGlob").map_or("**", String::as_str))
            .literal_separator(true)
            .build();
        let glob = glob.unwrap().compile_matcher();
        let start = query.get("pageToken").unwrap_or(&query["prefix"]).clone();
        let mut rest =
            self.objects.range(start..).take_while(|(name, _)| name.starts_with(&query["prefix"]));
        let listed = rest.by_ref().take(self.page_size).filter(|(name, _)| glob.is_match(name));
        let items: Vec<_> = listed.map(|(name, object)| resource(name, object)).collect();
        let mut page = json!({});
        if !items.is_empty() {
            page["items"] = items.into();
        }
        if let Some((name, _)) = rest.next() {
            page["nextPageToken"] = name.as_str().into();
        }
        HttpResponse::Ok().json(page)
    }

    fn write(&mut self, description: Value, content: Vec<u8>, query: &Parameters) -> HttpResponse {
        let name = description["name"].as_str().unwrap().to_owned();
        if self.refuses.is_some_and(|part| name.contains(part)) {
            self.faulted += 1;
            return refusal(403);
        }
        let checksum = STANDARD.encode(crc32c::crc32c(&content).to_be_bytes());
        if description["crc32c"] != checksum {
            return refusal(400);
        }
        if !self.meets_precondition(&name, query) {
            return refusal(412);
        }
        let written_at = self.objects.get(&name).and_then(|object| object.written_at);
        if self.limits_writes && written_at.is_some_and(|at| at.elapsed() < Duration::from_secs(1))
        {
            self.throttled += 1;
            return refusal(429);
        }
        self.store(description, content, Some(Instant::now()));
        if self.lost_answers > 0 {
            self.lost_answers -= 1;
            return refusal(503);
        }
        HttpResponse::Ok().json(resource(&name, &self.objects[&name]))
    }

    fn take_chunk(&mut self, id: &str, content_range: &str, chunk: &[u8]) -> HttpResponse {
        let Some((description, received)) = self.uploads.get_mut(id) else { return refusal(410) };
        let (range, total) = content_range.strip_prefix("bytes ").unwrap().split_once('/').unwrap();
        let total: usize = total.parse().unwrap();
        if range != "*" {
            let end = received.len() + chunk.len();
            let is_aligned = end == total || chunk.len().is_multiple_of(256 << 10);
            if range != format!("{}-{}", received.len(), end - 1) || !is_aligned {
                return refusal(400);
            }
            let kept = &chunk[..self.cuts_chunks_at.unwrap_or(usize::MAX).min(chunk.len())];
            received.extend(kept);
            self.chunks.push(kept.len());
            if kept.len() < chunk.len() {
                return refusal(503);
            }
        }
        if received.len() == total {
            let (description, content) = (description.clone(), received.clone());
            return self.write(description, content, &Parameters::new());
        }
        let mut response = HttpResponse::PermanentRedirect();
        if let Some(last) = received.len().checked_sub(1) {
            response.insert_header(("range", format!("bytes=0-{last}")));
        }
        response.finish()
    }

    fn object(&self, name: &str) -> Option<StoredObject> {
        self.objects.get(name).cloned()
    }

    fn meets_precondition(&mut self, name: &str, query: &Parameters) -> bool {
        let current = self.objects.get(name).map_or(0, |object| object.generation).to_string();
        let is_met = query.get("ifGenerationMatch").is_none_or(|expected| *expected == current);
        self.failed_preconditions += usize::from(!is_met);
        is_met
    }

    fn store(&mut self, description: Value, content: Vec<u8>, written_at: Option<Instant>) {
        self.generations += 1;
        let name = description["name"].as_str().unwrap().to_owned();
        let summary = description["metadata"]["dshTaskList"].as_str().map(str::to_owned);
        let generation = self.generations;
        self.objects
            .insert(name, StoredObject { content, summary, description, generation, written_at });
    }
}

fn resource(name: &str, object: &StoredObject) -> Value {
    let mut resource = json!({"name": name, "generation": object.generation.to_string()});
    if let Some(summary) = &object.summary {
        resource["metadata"] = json!({"dshTaskList": summary});
    }
    resource
}

fn refusal(status: u16) -> HttpResponse {
    let error = json!({"error": {"code": status, "message": "the mock says no"}});
    HttpResponse::build(StatusCode::from_u16(status).unwrap()).json(error)
}

/// The metadata and the content.
fn split_multipart(content_type: &str, body: &[u8]) -> (Value, Vec<u8>) {
    let boundary = content_type.strip_prefix("multipart/related; boundary=").unwrap();
    let body = body.strip_suffix(format!("\r\n--{boundary}--").as_bytes()).unwrap();
    let middle = find(body, format!("\r\n--{boundary}\r\n").as_bytes()).unwrap();
    let (first, second) = body.split_at(middle);
    let payload = |part: &[u8]| part[find(part, b"\r\n\r\n").unwrap() + 4..].to_vec();
    (serde_json::from_slice(&payload(first)).unwrap(), payload(second))
}

fn find(bytes: &[u8], part: &[u8]) -> Option<usize> {
    bytes.windows(part.len()).position(|window| window == part)
}
