//! Builds each service's `object_store` client.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::http::HttpBuilder;
use object_store::{ClientOptions, ObjectStore, RetryConfig};

use super::credentials::CommandCredentials;
use super::exchange::WatchingConnector;
use crate::error::{Error, Result};

const LONGEST_CONNECT: Duration = Duration::from_secs(10);
const USER_AGENT: &str = concat!("shmstream/", env!("CARGO_PKG_VERSION"));
/// Values are kept out of messages if their name has one of these in it.
const SECRET_WORDS: [&str; 4] = ["key", "secret", "token", "proxy_url"];
/// Settings of the connector, which `object_store` does not have.
const CA_BUNDLE: &str = "ca_bundle";
const REFUSED_HOST: &str = "refused_host";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Service {
    S3,
    Google,
    Azure,
    Http,
}

/// How to reach a bucket. It holds secrets, so it has no `Debug`.
#[derive(Clone, PartialEq, Eq)]
pub struct Endpoint {
    pub service: Service,
    /// A bucket's name, or for HTTP a URL.
    pub bucket: String,
    /// `object_store`'s settings. Unknown ones among the defaults are passed over.
    pub defaults: Vec<(String, String)>,
    pub options: Vec<(String, String)>,
    pub headers: Vec<(String, String)>,
    /// A program that prints AWS credentials, or nothing.
    pub credential_command: Vec<String>,
    /// Whether to ask for the machine's own identity once an unsigned request is refused.
    pub may_use_machine: bool,
    pub takes_small_reads: bool,
    pub tries: u32,
    /// The longest silence.
    pub timeout: Duration,
}

/// What has been learnt from the store's answers.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Route {
    pub region: Option<String>,
    pub uses_machine: bool,
}

impl Endpoint {
    pub(super) fn build(
        &self,
        route: &Route,
        credentials: Option<Arc<CommandCredentials>>,
    ) -> Result<Arc<dyn ObjectStore>> {
        let client = ClientOptions::new()
            .with_allow_http(true)
            .with_user_agent(HeaderValue::from_static(USER_AGENT))
            .with_default_headers(self.header_map()?)
            .with_timeout_disabled()
            .with_read_timeout(self.timeout)
            .with_connect_timeout(self.timeout.min(LONGEST_CONNECT));
        let connector = WatchingConnector {
            ca_bundle: self.setting(CA_BUNDLE),
            refused_host: self.setting(REFUSED_HOST),
        };
        // The client retries, so that one policy covers every fault.
        let retry = RetryConfig { max_retries: 0, ..RetryConfig::default() };
        macro_rules! configured {
            ($builder:ty) => {{
                let builder = <$builder>::new()
                    .with_client_options(client)
                    .with_retry(retry)
                    .with_http_connector(connector);
                let settings = self.settings(route)?.into_iter();
                settings.fold(builder, |builder, (key, value)| builder.with_config(key, value))
            }};
        }
        let bucket = &self.bucket;
        let built = match self.service {
            Service::S3 => {
                let mut builder = configured!(AmazonS3Builder).with_bucket_name(bucket);
                if let Some(credentials) = credentials {
                    builder = builder.with_credentials(credentials);
                }
                builder.with_disable_bulk_delete(true).build().map(shared)
            }
            Service::Google => {
                configured!(GoogleCloudStorageBuilder).with_bucket_name(bucket).build().map(shared)
            }
            Service::Azure => {
                configured!(MicrosoftAzureBuilder).with_container_name(bucket).build().map(shared)
            }
            Service::Http => configured!(HttpBuilder).with_url(bucket).build().map(shared),
        };
        built.map_err(|cause| {
            Error::config(self.redact(format!("the storage settings do not work: {cause}")))
        })
    }

    fn setting(&self, name: &str) -> Option<String> {
        let found = self.defaults.iter().chain(&self.options).rfind(|(key, _)| key == name);
        found.map(|(_, value)| value.clone())
    }

    fn settings<'a, K: FromStr>(&'a self, route: &'a Route) -> Result<Vec<(K, &'a str)>> {
        let known = |key: &str, value: &'a str| Some((key.parse().ok()?, value));
        let defaults = self.defaults.iter().filter_map(|(key, value)| known(key, value));
        let mut settings: Vec<_> = defaults.collect();
        for (key, value) in self.options.iter().filter(|(key, _)| key != CA_BUNDLE) {
            let unknown = || Error::config(format_args!("storage_options has no key {key:?} here"));
            settings.push(known(key, value).ok_or_else(unknown)?);
        }
        settings.extend(route.region.as_ref().and_then(|region| known("region", region)));
        settings.extend(route.uses_machine.then(|| known("skip_signature", "false")).flatten());
        Ok(settings)
    }

    fn header_map(&self) -> Result<HeaderMap> {
        let header = |(name, value): &(String, String)| {
            let parsed = HeaderName::from_str(name).ok().zip(HeaderValue::from_str(value).ok());
            // A whole header that was given as a name is not quoted.
            let name = name.split([':', ' ']).next().unwrap_or_default();
            let invalid = format_args!("the header {name:?} or its value has an invalid character");
            parsed.ok_or_else(|| Error::config(invalid))
        };
        self.headers.iter().map(header).collect()
    }

    /// A library's message can quote a URL or a setting.
    pub(super) fn redact(&self, text: String) -> String {
        let is_secret = |(key, _): &&(String, String)| SECRET_WORDS.iter().any(|w| key.contains(w));
        let settings = self.defaults.iter().chain(&self.options).filter(is_secret);
        let values = settings.chain(&self.headers).map(|(_, value)| &**value);
        let secrets = values.chain(self.bucket.split_once('?').map(|(_, query)| query));
        secrets
            .filter(|secret| secret.len() > 3)
            .fold(text, |text, secret| text.replace(secret, "***"))
    }
}

fn shared(store: impl ObjectStore) -> Arc<dyn ObjectStore> {
    Arc::new(store)
}
