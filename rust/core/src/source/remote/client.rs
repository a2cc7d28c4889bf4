//! Makes a request until it works, or says why it cannot.

use std::error::Error as _;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::StatusCode;
use object_store::client::{HttpError, HttpErrorKind};
use object_store::path::Path as Key;
use object_store::{Error as Fault, ObjectStore};

use super::credentials::CommandCredentials;
use super::exchange::{Exchange, watched};
use super::stores::{Endpoint, Route, Service};
use crate::error::{Error, Kind, Result};
use crate::sys::{locked, nonce};

const FIRST_PAUSE_SECONDS: f64 = 0.1;
const PAUSE_GROWTH: f64 = 2.5;
const LONGEST_PAUSE: Duration = Duration::from_secs(20);
const LONGEST_ASKED_PAUSE: Duration = Duration::from_secs(300);
/// A server that has never answered is more likely mistyped than down.
const TRIES_BEFORE_ANY_ANSWER: u32 = 5;
const METADATA_RETRIES: u32 = 2;
/// Of one request, for new credentials or another region.
const MAX_CORRECTIONS: u32 = 3;

#[derive(Clone)]
pub struct Object {
    /// What is being done to it, for messages.
    pub action: &'static str,
    pub key: Key,
    pub path: PathBuf,
}

pub struct Client {
    pub endpoint: Endpoint,
    credentials: Option<Arc<CommandCredentials>>,
    store: Mutex<(Route, Arc<dyn ObjectStore>)>,
    has_answered: AtomicBool,
}

impl Client {
    pub fn new(endpoint: Endpoint) -> Result<Self> {
        let command = Some(endpoint.credential_command.clone()).filter(|words| !words.is_empty());
        let credentials = command.map(|command| Arc::new(CommandCredentials::new(command)));
        let store = endpoint.build(&Route::default(), credentials.clone())?;
        let store = Mutex::new((Route::default(), store));
        Ok(Self { endpoint, credentials, store, has_answered: AtomicBool::new(false) })
    }

    pub async fn request<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        object: &Object,
        make: impl Fn(Arc<dyn ObjectStore>) -> F,
    ) -> Result<(T, Exchange)> {
        self.request_with_progress(object, &AtomicU64::new(0), make).await
    }

    /// The count of failures starts again whenever `progress` has moved.
    pub async fn request_with_progress<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        object: &Object,
        progress: &AtomicU64,
        make: impl Fn(Arc<dyn ObjectStore>) -> F,
    ) -> Result<(T, Exchange)> {
        let (mut route, mut store) = locked(&self.store).clone();
        let (mut failures, mut corrections, mut unsigned_refusal) = (0, 0, None);
        loop {
            let before = progress.load(Relaxed);
            let (result, exchange) = watched(make(store.clone())).await;
            let has_answered = self.has_answered.fetch_or(exchange.status.is_some(), Relaxed);
            let fault = match result {
                Ok(value) => {
                    if corrections > 0 {
                        *locked(&self.store) = (route, store);
                    }
                    return Ok((value, exchange));
                }
                Err(fault) => fault,
            };
            if progress.load(Relaxed) != before {
                (failures, corrections) = (0, corrections.min(1));
            }
            let error = self.explain(object, &route, &fault, &exchange);
            let is_transient = exchange.status.is_some_and(is_passing)
                || is_transport(&fault, &exchange)
                || error_code(&fault) == " (RequestTimeout)";
            // No metadata service, or no role there.
            let is_machine_absent = |(store_server, _): &mut (String, _)| {
                *store_server != exchange.server
                    && (!is_transient || exchange.status.is_none() && failures >= METADATA_RETRIES)
            };
            if let Some((_, refusal)) = unsigned_refusal.take_if(is_machine_absent) {
                return Err(refusal);
            } else if is_transient {
                failures += 1;
                let most = if has_answered { u32::MAX } else { TRIES_BEFORE_ANY_ANSWER };
                if failures >= self.endpoint.tries.min(most) {
                    return Err(error.during(format_args!("after {failures} tries")));
                }
                let pause = pause(failures, exchange.retry_after);
                match exchange.status {
                    Some(StatusCode::TOO_MANY_REQUESTS) => {
                        log::warn!("waiting {pause:.1?} for the server's rate limit: {error}")
                    }
                    _ => log::warn!("trying again in {pause:.1?}: {error}"),
                }
                tokio::time::sleep(pause).await;
                continue;
            }
            corrections += 1;
            let corrected = self.correct(&route, &error, &exchange);
            let Some(next) = corrected.filter(|_| corrections <= MAX_CORRECTIONS) else {
                return Err(error);
            };
            if next.uses_machine && !route.uses_machine {
                (failures, unsigned_refusal) = (0, Some((exchange.server, error)));
            }
            if next != route {
                store = self.endpoint.build(&next, self.credentials.clone())?;
                route = next;
            }
        }
    }

    /// The route on which a refused request may work.
    fn correct(&self, route: &Route, error: &Error, exchange: &Exchange) -> Option<Route> {
        let is_misdirected =
            matches!(exchange.status?, StatusCode::MOVED_PERMANENTLY | StatusCode::BAD_REQUEST);
        if is_misdirected && exchange.region.is_some() && exchange.region != route.region {
            return Some(Route { region: exchange.region.clone(), ..route.clone() });
        }
        // Azure hides a private container from an unsigned request.
        let is_hidden = self.endpoint.service == Service::Azure && !route.uses_machine;
        if error.kind != Kind::Denied && !(is_hidden && exchange.status?.is_client_error()) {
            return None;
        } else if let Some(credentials) = &self.credentials {
            credentials.note_refusal();
            return Some(route.clone());
        }
        let may_sign = self.endpoint.may_use_machine && !route.uses_machine;
        may_sign.then(|| Route { uses_machine: true, ..route.clone() })
    }

    /// Never quotes a server's text, which can repeat a key.
    fn explain(&self, object: &Object, route: &Route, fault: &Fault, exchange: &Exchange) -> Error {
        let (server, status) = (&exchange.server, exchange.status.filter(|s| !s.is_success()));
        let is_unsigned = !route.uses_machine
            && self.endpoint.defaults.iter().any(|(key, _)| key == "skip_signature");
        let is_denied = matches!(fault, Fault::PermissionDenied { .. } | Fault::Unauthenticated { .. })
            // S3's answer to an expired token.
            || status == Some(StatusCode::BAD_REQUEST) && self.endpoint.service == Service::S3
            || matches!(status, Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN));
        let (kind, remedy) = match fault {
            Fault::Precondition { .. } => return Error::changed(&object.path),
            Fault::NotFound { .. } => (Kind::NotFound, ""),
            _ if is_denied && is_unsigned => (Kind::Denied, ". No credentials were found."),
            _ if is_denied => (Kind::Denied, ". Check the credentials and their permissions."),
            _ if is_transport(fault, exchange) => (Kind::Unreachable, ""),
            _ => (Kind::Io, ""),
        };
        let cause = root_cause(fault);
        let problem = match status {
            Some(status) => format!("{server} answered {status}{}", error_code(fault)),
            None if kind == Kind::Unreachable && !server.is_empty() => {
                format!("no answer from {server} ({cause})")
            }
            None => cause,
        };
        let Object { action, path, .. } = object;
        let problem = self.endpoint.redact(problem);
        Error::new(kind, format_args!("cannot {action} {}: {problem}{remedy}", path.display()))
    }
}

fn is_passing(status: StatusCode) -> bool {
    (status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED)
        || matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT)
}

fn is_transport(fault: &Fault, exchange: &Exchange) -> bool {
    let mut errors = causes(fault).filter_map(|cause| cause.downcast_ref::<HttpError>());
    exchange.status.is_none_or(|status| status.is_success())
        && errors.any(|error| error.kind() != HttpErrorKind::InvalidRequest)
}

fn causes(fault: &Fault) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    std::iter::successors(fault.source().or(Some(fault)), |&cause| cause.source())
}

fn root_cause(fault: &Fault) -> String {
    causes(fault).last().map(ToString::to_string).unwrap_or_default()
}

/// Such as " (SignatureDoesNotMatch)".
fn error_code(fault: &Fault) -> String {
    let body = root_cause(fault);
    let code = body.split_once("<Code>").and_then(|(_, rest)| rest.split_once("</Code>"));
    let code = code.filter(|(code, _)| code.bytes().all(|c| c.is_ascii_alphabetic()));
    code.map(|(code, _)| format!(" ({code})")).unwrap_or_default()
}

/// Spread at random, so that a cluster's ranks do not come back together.
fn pause(failures: u32, asked: Option<Duration>) -> Duration {
    let seconds = FIRST_PAUSE_SECONDS * PAUSE_GROWTH.powi(failures.min(32) as i32 - 1);
    let spread = 0.75 + (nonce() % 512) as f64 / 1024.0;
    let own = Duration::from_secs_f64(seconds).min(LONGEST_PAUSE).mul_f64(spread);
    own.max(asked.unwrap_or_default().min(LONGEST_ASKED_PAUSE))
}
