//! A Schema Registry in memory, on loopback, which can be made to misbehave. The Kafka suite uses a real one.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};

pub struct Registry {
    pub url: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    /// Each subject with one of its versions. The first of each context, such as `:.eu:`, has the id 1.
    pub schemas: Vec<(String, Value)>,
    /// The `Authorization` header that it requires.
    pub authorization: Option<String>,
    pub mood: Mood,
    /// The method and path of each request.
    pub requests: Vec<String>,
    pub unanswered: Vec<TcpStream>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Mood {
    #[default]
    Well,
    Failing,
    Silent,
}

impl Registry {
    pub fn start() -> Self {
        let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<State>>::default());
        let (url, shared) = (format!("http://{}", listener.local_addr().unwrap()), state.clone());
        std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| drop(serve(stream, &shared))));
        Self { url, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn add(&self, subject: &str, avro: &str) {
        self.state().schemas.push((subject.into(), json!({"schema": avro})));
    }
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) -> std::io::Result<()> {
    let mut reader = BufReader::new(&stream);
    let head: Vec<_> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    let mut body = vec![0; header("content-length").map_or(0, |length| length.parse().unwrap())];
    reader.read_exact(&mut body)?;
    let (request, mut state) = (head.first().map_or("", |line| line.trim_end_matches(" HTTP/1.1")), state.lock());
    state.requests.push(request.into());
    let (status, reply) = match state.mood {
        Mood::Silent => {
            state.unanswered.push(stream);
            return Ok(());
        }
        Mood::Failing => (503, json!({"error_code": 50001, "message": "the store is away"})),
        _ if header("authorization") != state.authorization.as_deref() => (401, json!({"error_code": 401})),
        _ => state.answer(request, serde_json::from_slice(&body).unwrap_or_default()),
    };
    write!(stream, "HTTP/1.1 {status} X\r\nconnection: close\r\n\r\n{reply}")
}

/// A subject's context, and its name there.
fn split(subject: &str) -> (&str, &str) {
    subject.strip_prefix(":.").and_then(|rest| rest.split_once(':')).unwrap_or(("", subject))
}

impl State {
    fn answer(&mut self, request: &str, body: Value) -> (u16, Value) {
        let (path, query) = request.split_once('?').unwrap_or((request, ""));
        let path: Vec<_> = path.split('/').collect();
        if let ["POST ", "subjects", subject, "versions"] = path[..] {
            self.schemas.push((subject.into(), body));
            return (200, json!({"id": self.schemas.len()}));
        }
        let described = |(at, (subject, stored)): (usize, &(String, Value))| {
            let mut stored = stored.clone();
            let version = self.schemas[..=at].iter().filter(|other| other.0 == *subject).count();
            let id = self.schemas[..=at].iter().filter(|other| split(&other.0).0 == split(subject).0).count();
            (stored["id"], stored["subject"], stored["version"]) = (json!(id), json!(subject), json!(version));
            stored
        };
        let mut all = self.schemas.iter().enumerate().map(described);
        let is = |field: &Value, text: &str| field.as_u64() == text.parse().ok();
        let found = match path[..] {
            // Other contexts are searched only for a subject that is named.
            ["GET ", "schemas", "ids", id] => {
                let subject = |one: &Value| one["subject"].as_str().unwrap().to_owned();
                let mut all = all.filter(|one| is(&one["id"], id));
                let named = all.clone().find(|one| query.strip_prefix("subject=") == Some(split(&subject(one)).1));
                named.or_else(|| all.find(|one| split(&subject(one)).0.is_empty()))
            }
            ["GET ", "subjects", subject, "versions", version] => {
                let mut all = all.filter(|one| one["deleted"] != true || query == "deleted=true");
                all.rfind(|one| one["subject"] == subject && (version == "latest" || is(&one["version"], version)))
            }
            ["POST ", "subjects", subject] => {
                all.find(|one| one["subject"] == subject && one["schema"] == body["schema"])
            }
            _ => return (404, json!({"error_code": 404})),
        };
        found.map_or((404, json!({"error_code": 40403})), |stored| (200, stored))
    }
}
