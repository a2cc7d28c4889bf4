//! Follows redirects, and keeps secrets with the origin that they were meant for.

use http::header::{ACCEPT, ACCEPT_ENCODING, HeaderName, IF_MATCH, IF_NONE_MATCH, LOCATION, RANGE};
use http::{Method, StatusCode};
use object_store::client::{HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService};
use reqwest::{Client, Url};

const MAX_REDIRECTS: usize = 10;
/// They say what is asked for. Any other header may say who asks.
static PUBLIC_HEADERS: [HeaderName; 5] = [ACCEPT, ACCEPT_ENCODING, IF_MATCH, IF_NONE_MATCH, RANGE];

pub async fn follow(client: &Client, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
    for _ in 0..=MAX_REDIRECTS {
        let answer = client.call(request.clone()).await?;
        match redirected(request, &answer) {
            Some(next) => request = next,
            None => return Ok(answer),
        }
    }
    Err(HttpError::new_boxed(HttpErrorKind::InvalidRequest, "too many redirects".into()))
}

/// `None` if the answer is not a redirect that may be followed.
fn redirected(mut request: HttpRequest, answer: &HttpResponse) -> Option<HttpRequest> {
    let is_read = matches!(*request.method(), Method::GET | Method::HEAD);
    match answer.status() {
        StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT => {}
        StatusCode::MOVED_PERMANENTLY | StatusCode::FOUND | StatusCode::SEE_OTHER if is_read => {}
        _ => return None,
    }
    let from = Url::parse(&request.uri().to_string()).ok()?;
    let to = from.join(str::from_utf8(answer.headers().get(LOCATION)?.as_bytes()).ok()?).ok()?;
    if !is_same_server(&from, &to) {
        // A body is the user's data, or a login.
        if !is_read {
            return None;
        }
        let headers = request.headers().iter().filter(|(name, _)| PUBLIC_HEADERS.contains(name));
        *request.headers_mut() = headers.map(|(name, v)| (name.clone(), v.clone())).collect();
    }
    *request.uri_mut() = to.as_str().parse().ok()?;
    Some(request)
}

/// The same origin, or only a change from http to https.
fn is_same_server(from: &Url, to: &Url) -> bool {
    // A scheme's usual port is `None`.
    (from.host(), from.port()) == (to.host(), to.port())
        && (from.scheme() == to.scheme() || to.scheme() == "https")
}
