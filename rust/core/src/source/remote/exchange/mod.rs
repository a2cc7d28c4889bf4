//! Makes `object_store`'s HTTP exchanges, and watches them for what it does not pass on.

mod redirects;
mod transport;

use std::cell::RefCell;
use std::time::{Duration, UNIX_EPOCH};

use async_trait::async_trait;
use http::{HeaderMap, StatusCode};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::{ClientOptions, Error as Fault};

use crate::sys::now;

/// Values of `Content-Encoding`. Uploaders put all sorts of harmless words there too.
const COMPRESSIONS: [&str; 4] = ["gzip", "br", "zstd", "deflate"];

tokio::task_local! {
    static LAST: RefCell<Exchange>;
}

#[derive(Clone, Default)]
pub struct Exchange {
    /// A host and port.
    pub server: String,
    /// `None` if no answer came.
    pub status: Option<StatusCode>,
    /// Nanoseconds since 1970, by the server's clock if it says.
    pub date: i64,
    pub accepts_ranges: bool,
    pub retry_after: Option<Duration>,
    pub region: Option<String>,
    pub content_length: Option<u64>,
    /// The compression that the body is marked with.
    pub content_encoding: Option<&'static str>,
    /// The one that the object is marked with, if the store says. It may have unpacked the body.
    pub stored_encoding: Option<&'static str>,
}

/// Among a request's extensions: more headers for it.
#[derive(Clone)]
pub struct ExtraHeaders(pub HeaderMap);

/// What the future gives, and the last exchange that it had.
pub async fn watched<T>(future: impl Future<Output = T>) -> (T, Exchange) {
    LAST.scope(RefCell::default(), async { (future.await, LAST.with(RefCell::take)) }).await
}

/// The last exchange so far, of a future that is being [`watched`].
pub fn last() -> Exchange {
    LAST.with(|last| last.borrow().clone())
}

#[derive(Debug)]
pub struct WatchingConnector {
    pub ca_bundle: Option<String>,
    /// A host that `object_store` falls back on, though the user has named another.
    pub refused_host: Option<String>,
}

impl HttpConnector for WatchingConnector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let client = transport::client(options, self.ca_bundle.as_deref())
            .map_err(|source| Fault::Generic { store: "HTTP", source })?;
        let headers = options.get_default_headers().cloned().unwrap_or_default();
        Ok(HttpClient::new(Watching { client, headers, refused_host: self.refused_host.clone() }))
    }
}

#[derive(Debug)]
struct Watching {
    client: reqwest::Client,
    /// Not the client's defaults, which would go with a redirect too.
    headers: HeaderMap,
    refused_host: Option<String>,
}

#[async_trait]
impl HttpService for Watching {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        if self.refused_host.is_some() && request.uri().host() == self.refused_host.as_deref() {
            let problem = "the configured metadata service gave no credentials";
            return Err(HttpError::new_boxed(HttpErrorKind::Connect, problem.into()));
        }
        let extra = request.extensions_mut().remove::<ExtraHeaders>();
        for (name, value) in extra.iter().flat_map(|extra| &extra.0).chain(&self.headers) {
            request.headers_mut().entry(name).or_insert_with(|| value.clone());
        }
        let authority = request.uri().authority().map_or("", |authority| authority.as_str());
        let server = authority.rsplit('@').next().unwrap_or_default().to_owned();
        let mut response = redirects::follow(&self.client, request).await;
        // rclone answers a request for a range with 200.
        if let Ok(answer) = &mut response
            && answer.status() == StatusCode::OK
            && answer.headers().contains_key("content-range")
        {
            *answer.status_mut() = StatusCode::PARTIAL_CONTENT;
        }
        let answer = response.as_ref().ok();
        let header = |name| answer?.headers().get(name)?.to_str().ok();
        let date = header("date").and_then(|date| httpdate::parse_http_date(date).ok());
        let date = date.and_then(|date| date.duration_since(UNIX_EPOCH).ok());
        let status = answer.map(HttpResponse::status);
        let is_throttled = status == Some(StatusCode::TOO_MANY_REQUESTS);
        let exchange = Exchange {
            server,
            status,
            date: date.map_or_else(now, |date| date.as_nanos() as i64),
            accepts_ranges: header("accept-ranges") == Some("bytes"),
            retry_after: header("retry-after")
                // The Hugging Face Hub's.
                .or_else(|| header("ratelimit").filter(|_| is_throttled)?.split("t=").nth(1))
                .and_then(|seconds| seconds.parse().ok())
                .map(Duration::from_secs),
            region: header("x-amz-bucket-region")
                .filter(|name| name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-'))
                .map(String::from),
            content_length: header("content-length").and_then(|length| length.parse().ok()),
            content_encoding: header("content-encoding").and_then(compression),
            stored_encoding: header("x-goog-stored-content-encoding").and_then(compression),
        };
        let _ = LAST.try_with(|last| last.replace(exchange));
        response
    }
}

fn compression(encodings: &str) -> Option<&'static str> {
    let has = |name: &&str| encodings.split(',').any(|word| word.trim().eq_ignore_ascii_case(name));
    COMPRESSIONS.into_iter().find(has)
}
