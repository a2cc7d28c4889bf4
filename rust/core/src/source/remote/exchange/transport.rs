//! Builds the HTTP client. `object_store`'s own would follow redirects, with all of its headers.

use std::error::Error;

use object_store::{ClientConfigKey as Key, ClientOptions};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::redirect::Policy;
use reqwest::tls::Certificate;
use reqwest::{Client, NoProxy, Proxy};

use crate::sys::nonce;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// `ca_bundle` is a file whose certificates replace the system's.
pub fn client(options: &ClientOptions, ca_bundle: Option<&str>) -> Result<Client> {
    let settings = Settings(options);
    let mut builder = Client::builder()
        .redirect(Policy::none())
        .https_only(!settings.flag(Key::AllowHttp)?)
        .danger_accept_invalid_certs(settings.flag(Key::AllowInvalidCertificates)?)
        .http2_keep_alive_while_idle(settings.flag(Key::Http2KeepAliveWhileIdle)?);
    macro_rules! apply {
        ($($key:ident, $parse:expr => $method:ident;)*) => {$(
            if let Some(value) = settings.parsed(Key::$key, $parse)? {
                builder = builder.$method(value);
            }
        )*};
    }
    let duration = |text: &str| humantime::parse_duration(text).ok();
    apply! {
        UserAgent, |text| text.parse::<http::HeaderValue>().ok() => user_agent;
        Timeout, duration => timeout;
        ConnectTimeout, duration => connect_timeout;
        ReadTimeout, duration => read_timeout;
        PoolIdleTimeout, duration => pool_idle_timeout;
        PoolMaxIdlePerHost, |text| text.parse().ok() => pool_max_idle_per_host;
        Http2KeepAliveInterval, duration => http2_keep_alive_interval;
        Http2KeepAliveTimeout, duration => http2_keep_alive_timeout;
        Http2MaxFrameSize, |text| text.parse::<u32>().ok() => http2_max_frame_size;
    }
    if settings.flag(Key::Http2Only)? {
        builder = builder.http2_prior_knowledge();
    } else if settings.flag(Key::Http1Only)? {
        builder = builder.http1_only();
    }
    if settings.flag(Key::RandomizeAddresses)? {
        builder = builder.dns_resolver(SpreadingResolver);
    }
    if let Some(proxy) = settings.parsed(Key::ProxyUrl, |url| Proxy::all(url).ok())? {
        let excluded = options.get_config_value(&Key::ProxyExcludes);
        builder = builder.proxy(proxy.no_proxy(excluded.as_deref().and_then(NoProxy::from_string)));
    }
    let pem = |text: &str| Certificate::from_pem(text.as_bytes()).ok();
    let mut certificates = Vec::from_iter(settings.parsed(Key::ProxyCaCertificate, pem)?);
    certificates.extend(ca_bundle.map(read_certificates).transpose()?.unwrap_or_default());
    builder = match ca_bundle.is_some() || settings.flag(Key::NoSystemCertificates)? {
        true => builder.tls_certs_only(certificates),
        false => builder.tls_certs_merge(certificates),
    };
    Ok(builder.build()?)
}

fn read_certificates(path: &str) -> Result<Vec<Certificate>> {
    let content = std::fs::read(path)
        .map_err(|cause| format!("cannot read the CA bundle {path}: {cause}"))?;
    let found = Certificate::from_pem_bundle(&content).ok().filter(|found| !found.is_empty());
    found.ok_or_else(|| format!("the CA bundle {path} is not a PEM file of certificates").into())
}

struct Settings<'a>(&'a ClientOptions);

impl Settings<'_> {
    /// The error leaves out the value, which can be a secret.
    fn parsed<T>(&self, key: Key, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        let invalid = || format!("{} has an invalid value", key.as_ref()).into();
        self.0.get_config_value(&key).map(|text| parse(&text).ok_or_else(invalid)).transpose()
    }

    fn flag(&self, key: Key) -> Result<bool> {
        let parse = |text: &str| match &*text.to_ascii_lowercase() {
            "1" | "true" | "on" | "yes" | "y" => Some(true),
            "0" | "false" | "off" | "no" | "n" => Some(false),
            _ => None,
        };
        Ok(self.parsed(key, parse)?.unwrap_or_default())
    }
}

/// Starts at a random one of a name's addresses, so that connections spread over a store's servers.
struct SpreadingResolver;

impl Resolve for SpreadingResolver {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let mut addresses = Vec::from_iter(tokio::net::lookup_host((name.as_str(), 0)).await?);
            let first = nonce() as usize % addresses.len().max(1);
            addresses.rotate_left(first);
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}
