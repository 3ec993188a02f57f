//! Checks the declarations of `ofi-sys` and `ucx-sys` against the libraries' real headers.
//!
//! Each crate's source is translated into a C file of static assertions, which the C compiler then judges. A structure gets
//! a *mirror* in C with the members that Rust has, so that the two layouts can be compared. `CPATH` selects other headers.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;

use libtest_mimic::{Arguments, Trial};
use syn::parse::{ParseStream, Parser};
use syn::{
    BinOp, Expr, FnArg, ForeignItemFn, GenericArgument, Item, Lit, PathArguments, ReturnType,
    Signature, Type, UnOp,
};

const OFI_HEADERS: &[&str] = &[
    "rdma/fabric.h",
    "rdma/fi_atomic.h",
    "rdma/fi_cm.h",
    "rdma/fi_domain.h",
    "rdma/fi_endpoint.h",
    "rdma/fi_errno.h",
    "rdma/fi_rma.h",
    "rdma/fi_tagged.h",
];
const UCX_HEADERS: &[&str] = &["ucp/api/ucp.h", "ucs/debug/log_def.h"];

/// The structures that have grown, that we allocate, and that the library may use to their ends.
const USED_WHOLE: [&str; 2] = ["fi_cq_attr", "fi_cq_err_entry"];

fn last_name(path: &syn::Path) -> String {
    path.segments.last().unwrap().ident.to_string()
}

fn named_type(name: &str) -> String {
    match name {
        "c_void" => "void".into(),
        "c_char" => "char".into(),
        "c_schar" => "signed char".into(),
        "c_int" => "int".into(),
        "c_uint" => "unsigned".into(),
        "usize" => "size_t".into(),
        "isize" => "ssize_t".into(),
        "u8" | "u16" | "u32" | "u64" => format!("uint{}_t", &name[1..]),
        "FILE" | "va_list" => name.into(),
        _ if name.ends_with("_t") || name.ends_with("_h") => name.into(),
        _ => format!("struct {name}"),
    }
}

fn function_pointer<'a>(arguments: impl Iterator<Item = &'a Type>, result: &ReturnType) -> String {
    let arguments: Vec<_> = arguments.map(c_type).collect();
    let arguments = if arguments.is_empty() { "void".into() } else { arguments.join(", ") };
    let result = match result {
        ReturnType::Default => "void".into(),
        ReturnType::Type(_, result) => c_type(result),
    };
    format!("typeof({result} (*)({arguments}))")
}

fn c_type(rust: &Type) -> String {
    match rust {
        Type::Ptr(pointer) => {
            let qualifier = if pointer.const_token.is_some() { "const " } else { "" };
            format!("typeof({qualifier}{} *)", c_type(&pointer.elem))
        }
        Type::Array(array) => format!("typeof({}[{}])", c_type(&array.elem), c_value(&array.len)),
        Type::BareFn(function) => {
            assert!(function.abi.is_some(), "a callback needs `extern \"C\"`");
            function_pointer(function.inputs.iter().map(|argument| &argument.ty), &function.output)
        }
        Type::Path(named) => match &named.path.segments.last().unwrap().arguments {
            // An `Option` holds a function pointer that may be null.
            PathArguments::AngleBracketed(option) => match &option.args[0] {
                GenericArgument::Type(function) => c_type(function),
                _ => panic!("a generic argument is no type"),
            },
            _ => named_type(&last_name(&named.path)),
        },
        _ => panic!("a type has no translation"),
    }
}

fn c_value(rust: &Expr) -> String {
    match rust {
        Expr::Lit(syn::ExprLit { lit: Lit::Int(number), .. }) => {
            format!("{}ull", number.base10_digits())
        }
        Expr::Path(named) => last_name(&named.path),
        Expr::Unary(unary) => {
            let sign = if matches!(unary.op, UnOp::Neg(_)) { '-' } else { '~' };
            format!("{sign}{}", c_value(&unary.expr))
        }
        Expr::Binary(shift) if matches!(shift.op, BinOp::Shl(_)) => {
            format!("({} << {})", c_value(&shift.left), c_value(&shift.right))
        }
        _ => panic!("a value has no translation"),
    }
}

/// The C file for one crate.
#[derive(Default)]
struct Assertions {
    text: String,
    /// The unions, which have no names in C.
    unions: Vec<syn::ItemUnion>,
}

impl Assertions {
    fn of(source: &str) -> Self {
        let items = syn::parse_file(source).unwrap().items;
        let mut this = Self::default();
        for item in &items {
            if let Item::Union(union) = item {
                this.unions.push(union.clone());
            }
        }
        items.iter().for_each(|item| this.add_item(item));
        this
    }

    fn assert(&mut self, condition: String, name: &str) {
        writeln!(self.text, "_Static_assert({condition}, \"{name} differs\");").unwrap();
    }

    fn assert_type(&mut self, theirs: &str, ours: &str, name: &str) {
        self.assert(format!("__builtin_types_compatible_p(typeof({theirs}), {ours})"), name);
    }

    fn add_item(&mut self, item: &Item) {
        let is_public = |visibility| matches!(visibility, &syn::Visibility::Public(_));
        match item {
            // That is the version of the declarations, and not of the headers.
            Item::Const(constant) if constant.ident == "API" => {}
            Item::Const(constant) if is_public(&constant.vis) => {
                let name = constant.ident.to_string();
                let ours = format!("({}){}", c_type(&constant.ty), c_value(&constant.expr));
                self.assert(format!("{name} == {ours}"), &name);
            }
            // A pointer stands for it only as an argument.
            Item::Type(alias) if alias.ident == "va_list" => {}
            Item::Type(alias) => {
                let name = alias.ident.to_string();
                self.assert_type(&name, &c_type(&alias.ty), &name);
            }
            Item::Struct(structure) => self.add_structure(structure),
            Item::Fn(function) if is_public(&function.vis) => self.add_function(&function.sig),
            Item::Macro(list) if list.ident.is_none() => {
                let all = |input: ParseStream<'_>| {
                    std::iter::from_fn(|| (!input.is_empty()).then(|| input.parse())).collect()
                };
                let functions: Vec<ForeignItemFn> = all.parse2(list.mac.tokens.clone()).unwrap();
                functions.iter().for_each(|function| self.add_function(&function.sig));
            }
            _ => {}
        }
    }

    fn add_function(&mut self, signature: &Signature) {
        let arguments = signature.inputs.iter().map(|argument| match argument {
            FnArg::Typed(argument) => &*argument.ty,
            FnArg::Receiver(_) => panic!("a C function has no `self`"),
        });
        let name = signature.ident.to_string();
        self.assert_type(
            &format!("&{name}"),
            &function_pointer(arguments, &signature.output),
            &name,
        );
    }

    /// The members of the union, if the type is one.
    fn members_of(&self, rust: &Type) -> Option<Vec<(String, String)>> {
        let Type::Path(named) = rust else { return None };
        let union = self.unions.iter().find(|union| union.ident == last_name(&named.path))?;
        let members = union.fields.named.iter();
        Some(
            members
                .map(|member| (member.ident.as_ref().unwrap().to_string(), c_type(&member.ty)))
                .collect(),
        )
    }

    fn add_structure(&mut self, structure: &syn::ItemStruct) {
        let name = structure.ident.to_string();
        let is_like_c = |attribute: &syn::Attribute| {
            attribute.path().is_ident("repr")
                && attribute.parse_args::<syn::Ident>().is_ok_and(|layout| layout == "C")
        };
        assert!(structure.attrs.iter().any(is_like_c), "{name} needs `repr(C)`");
        let theirs = named_type(&name);
        let mirror = format!("struct mirror_of_{name}");
        let mut declarations = String::new();
        let mut members = Vec::new();
        for field in &structure.fields {
            let field_name = field.ident.as_ref().unwrap().to_string();
            let field_name = field_name.trim_end_matches('_').to_owned();
            let Some(variants) = self.members_of(&field.ty) else {
                declarations += &format!("{} {field_name}; ", c_type(&field.ty));
                members.push((field_name, c_type(&field.ty)));
                continue;
            };
            let inner: String =
                variants.iter().map(|(name, ours)| format!("{ours} {name}; ")).collect();
            declarations += &format!("union {{ {inner}}} {field_name}; ");
            members.extend(
                variants.into_iter().map(|(name, ours)| (format!("{field_name}.{name}"), ours)),
            );
        }
        writeln!(self.text, "{mirror} {{ {declarations}}};").unwrap();

        if members.last().unwrap().0 != "_rest" {
            self.assert(
                format!("sizeof({theirs}) == sizeof({mirror})"),
                &format!("the size of {name}"),
            );
        } else if USED_WHOLE.contains(&name.as_str()) {
            self.assert(
                format!("sizeof({theirs}) <= sizeof({mirror})"),
                &format!("the size of {name}"),
            );
        }
        for (member, ours) in members.iter().filter(|(member, _)| !member.starts_with('_')) {
            let place = format!("offsetof({theirs}, {member}) == offsetof({mirror}, {member})");
            self.assert(place, &format!("the place of {name}.{member}"));
            self.assert_type(
                &format!("(({theirs} *)0)->{member}"),
                ours,
                &format!("the type of {name}.{member}"),
            );
        }
    }
}

/// What the compiler objects to, if anything.
fn objections(headers: &[&str], source: &str) -> Option<String> {
    let system = ["errno.h", "stddef.h", "stdint.h", "stdio.h"];
    let includes = system.iter().chain(headers).map(|header| format!("#include <{header}>\n"));
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, includes.collect::<String>() + &Assertions::of(source).text).unwrap();
    let output =
        Command::new("cc").args(["-fsyntax-only", "-w"]).arg(file.path()).output().unwrap();
    (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into())
}

/// All of a crate's source, as one file.
fn source_of(name: &str) -> String {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name).join("src");
    let read = |name: &str| std::fs::read_to_string(folder.join(name)).unwrap();
    let root = read("lib.rs");
    let modules = root.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';'));
    let modules: String = modules.map(|module| read(&format!("{module}.rs"))).collect();
    root.clone() + &modules.replace("//!", "//")
}

fn trial(name: &str, headers: &[&str], test: fn()) -> Trial {
    let is_skipped =
        Command::new("cc").arg("--version").output().is_err() || objections(headers, "").is_some();
    let note = if is_skipped { ": skipped without a C compiler and the headers" } else { "" };
    let test = move || {
        test();
        Ok(())
    };
    Trial::test(format!("the_declarations_of_{name}_match_its_headers{note}"), test)
        .with_ignored_flag(is_skipped)
}

/// The declarations pass, and each of these changes to them fails with its name.
fn check(name: &str, headers: &[&str], mistakes: &[[&str; 3]]) {
    let source = source_of(name);
    if let Some(text) = objections(headers, &source) {
        panic!("{text}");
    }
    for [right, wrong, blamed] in mistakes {
        let text = objections(headers, &source.replacen(right, wrong, 1)).unwrap_or_default();
        assert!(text.contains(&format!("{blamed} differs")), "`{wrong}` has passed: {text}");
    }
}

fn check_libfabric() {
    let mistakes = [
        ["FI_PEEK: u64 = 1 << 19", "FI_PEEK: u64 = 1 << 20", "FI_PEEK"],
        ["_blocking: [usize; 3]", "_blocking: [usize; 2]", "the place of fi_ops_cq.strerror"],
        ["_internal: [usize; 8]", "_internal: [usize; 4]", "the size of fi_context2"],
        ["mr_mode: c_int", "mr_mode: c_uint", "the type of fi_domain_attr.mr_mode"],
        ["command: c_int", "command: u64", "fi_control"],
    ];
    check("ofi-sys", OFI_HEADERS, &mistakes);
}

fn check_ucx() {
    let mistakes = [
        ["removes: c_int", "removes: usize", "ucp_tag_probe_nb"],
        ["ucs_status_t = c_schar", "ucs_status_t = c_int", "ucs_status_t"],
        [
            "pub send: Option<unsafe extern \"C\" fn(",
            "pub send: Option<extern \"C\" fn(u8, ",
            "ucp_request_param_t.cb.send",
        ],
    ];
    check("ucx-sys", UCX_HEADERS, &mistakes);
}

fn main() {
    let trials = vec![
        trial("libfabric", OFI_HEADERS, check_libfabric),
        trial("ucx", UCX_HEADERS, check_ucx),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
