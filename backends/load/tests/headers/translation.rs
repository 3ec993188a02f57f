//! Rust's types and constants, as C writes them.

use syn::{BinOp, Expr, GenericArgument, Lit, PathArguments, ReturnType, Type, UnOp};

pub(crate) fn last_name(path: &syn::Path) -> String {
    path.segments.last().unwrap().ident.to_string()
}

pub(crate) fn named_type(name: &str) -> String {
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

pub(crate) fn function_pointer<'a>(
    arguments: impl Iterator<Item = &'a Type>,
    result: &ReturnType,
) -> String {
    let arguments: Vec<_> = arguments.map(c_type).collect();
    let arguments = if arguments.is_empty() { "void".into() } else { arguments.join(", ") };
    let result = match result {
        ReturnType::Default => "void".into(),
        ReturnType::Type(_, result) => c_type(result),
    };
    format!("typeof({result} (*)({arguments}))")
}

pub(crate) fn c_type(rust: &Type) -> String {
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

pub(crate) fn c_value(rust: &Expr) -> String {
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
