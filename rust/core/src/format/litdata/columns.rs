//! LitData's serializers and tree specs as columns.

use serde::Deserialize;
use serde_json::{Value as Json, json};

use crate::error::Flaw;
use crate::layout::header::litdata::{NUMPY_DTYPES, TORCH_DTYPES};
use crate::layout::schema::{Column, Dtype, Framing, Kind, Schema};

#[derive(Deserialize)]
struct Node {
    r#type: Option<String>,
    context: Option<String>,
    children_spec: Vec<Node>,
}

/// The columns, and how they are nested.
pub fn describe(serializers: &[String], spec: Option<&str>) -> Result<(Schema, Json), Flaw> {
    let leaf = r#"[1, {"children_spec": []}]"#;
    let (_, root): (u32, Node) = serde_json::from_str(spec.unwrap_or(leaf))
        .map_err(|cause| format!("data_spec: {cause}"))?;
    let (mut schema, mut rest) = (Vec::new(), serializers.iter());
    let structure = visit(&root, None, &mut rest, &mut schema)?;
    let names: std::collections::BTreeSet<_> = schema.iter().map(|column| &column.name).collect();
    if rest.next().is_some() || schema.is_empty() || names.len() < schema.len() {
        return Err("data_spec and data_format do not name the same distinct values".into());
    }
    Ok((schema, structure))
}

fn visit(
    node: &Node,
    path: Option<&str>,
    serializers: &mut std::slice::Iter<String>,
    schema: &mut Schema,
) -> Result<Json, Flaw> {
    let Some(kind) = node.r#type.as_deref() else {
        let serializer = serializers.next().ok_or("data_spec has more values than data_format")?;
        let column = column(path.filter(|path| !path.is_empty()).unwrap_or("value"), serializer);
        let is_tensor = matches!(column.kind, Kind::Array(_)) && serializer.contains("tensor");
        schema.push(column);
        return Ok(json!({"leaf": if is_tensor { "tensor" } else { "plain" }}));
    };
    let (container, keys): (_, Vec<Json>) = match kind {
        "builtins.dict" | "collections.OrderedDict" => {
            let keys = serde_json::from_str(node.context.as_deref().unwrap_or_default());
            ("dict", keys.map_err(|cause| format!("data_spec: {cause}"))?)
        }
        "builtins.list" | "builtins.tuple" => {
            (&kind["builtins.".len()..], (0..node.children_spec.len()).map(Json::from).collect())
        }
        _ => {
            return Err(format!(
                "its samples hold a {kind}, and only dicts, lists and tuples are read"
            ));
        }
    };
    let child = |(key, child): (Json, &Node)| {
        let name = key.as_str().map_or_else(|| key.to_string(), String::from);
        let path = path.map_or_else(|| name.clone(), |path| format!("{path}.{name}"));
        let child = visit(child, Some(&path), serializers, schema)?;
        Ok(if container == "dict" { json!([key, child]) } else { child })
    };
    let children: Result<Vec<_>, Flaw> =
        keys.into_iter().zip(&node.children_spec).map(child).collect();
    Ok(json!({container: children?}))
}

fn column(name: &str, serializer: &str) -> Column {
    let (family, detail) = serializer.split_once(':').unwrap_or((serializer, ""));
    let framed = |framing| Column { framing, ..Column::of(name, Kind::Array(None)) };
    let bare =
        |dtypes: &[Dtype]| Some(Kind::Array(Some(*dtypes.get(detail.parse::<usize>().ok()?)?)));
    let kind = match (family, detail) {
        ("file" | "image", "jpeg") | ("jpeg" | "image", _) => {
            return Column::encoded(name, "rgb_tensor");
        }
        ("str" | "text", _) => Some(Kind::Text),
        ("int", _) => Some(Kind::Int),
        ("float", _) => Some(Kind::Float),
        ("bool", _) => Some(Kind::Bool),
        ("bytes" | "file", _) => Some(Kind::Bytes),
        ("numpy", _) => return framed(Framing::LitDataNumpy),
        ("tensor", _) => return framed(Framing::LitDataTensor),
        ("no_header_numpy", _) => bare(&NUMPY_DTYPES),
        ("no_header_tensor", code) if code != "10" => bare(&TORCH_DTYPES),
        ("pil", _) => return Column::encoded(name, "pil"),
        ("jpeg_array", _) => return Column::encoded(name, "list[rgb_tensor]"),
        ("json", _) => return Column::encoded(name, "litdata_json"),
        ("pickle", _) | (_, "pickle") => return Column::encoded(name, "pkl"),
        _ => None,
    };
    let unknown = || Column::encoded(name, &format!("litdata:{serializer}"));
    kind.map_or_else(unknown, |kind| Column::of(name, kind))
}

/// Whether LitData may have put such a value in an Arrow footer.
pub fn suits_arrow(serializer: &str) -> bool {
    ["str", "int", "float", "bool", "bytes", "json", "pickle"].contains(&serializer)
}
