//! Watches HTTP exchanges, for what `object_store` does not pass on.

use std::cell::RefCell;
use std::time::{Duration, UNIX_EPOCH};

use async_trait::async_trait;
use http::StatusCode;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};

use crate::sys::now;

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
}

/// What the future gives, and the last exchange that it had.
pub async fn watched<T>(future: impl Future<Output = T>) -> (T, Exchange) {
    LAST.scope(RefCell::default(), async { (future.await, LAST.with(RefCell::take)) }).await
}

#[derive(Debug)]
pub struct WatchingConnector;

impl HttpConnector for WatchingConnector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Watching(ReqwestConnector::default().connect(options)?)))
    }
}

#[derive(Debug)]
struct Watching(HttpClient);

#[async_trait]
impl HttpService for Watching {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let authority = request.uri().authority().map_or("", |authority| authority.as_str());
        let server = authority.rsplit('@').next().unwrap_or_default().to_owned();
        let mut response = self.0.execute(request).await;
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
        };
        let _ = LAST.try_with(|last| last.replace(exchange));
        response
    }
}
