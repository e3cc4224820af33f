// Every construct of format version 1. This file never changes: each release must read it and give the same results.
pir.program version 1 (
  %x: tensor<?x2xf32> dims ["batch", ""],
  %flag: tensor<i1> as "use \"it\"\n\u00e9",
  %any: tensor<*xf64>,
  %items: array<tensor<?xi32>>,
  %größe.$1: tensor<i64>,
) {
  // Constants: lists, one number for all, bits, and the special floats.
  %floats = pir.constant [[1, -2.5e0], [.5, +3.]] : tensor<2x2xf32>
  %special = pir.constant [inf, -inf, nan, -0.0, 0x7E01] : tensor<5xf16>
  %splat = pir.constant 7 : tensor<3xui8>
  %large = pir.constant 1 : tensor<10x10xi16>
  %none = pir.constant [] : tensor<0x3xui16>
  %truths = pir.constant [true, false,] : tensor<2xi1>
  %highest = pir.constant 18446744073709551615 : tensor<ui64>
  %lowest = pir.constant -128 : tensor<i8>
  %mask = pir.constant 0xFF00 : tensor<ui32>

  // Weights: on the line, in the file beside this one, and in the table at the end.
  %inline = pir.weight [10, 20] {key = "inline", trainable = true} : tensor<2xf32>
  %stored = pir.weight {key = "layer/stored"} : tensor<65xf32>
  %tabled = pir.weight {key = "tabled"} : tensor<2xi32>

  // Attributes of each kind, numbers as operands, stated types and places.
  %product = pir.matmul %x, %floats : tensor<?x2xf32> loc("model.py":3:9)
  %shifted = pir.add %product, %inline loc("model.onnx" node "/net/Add")
  %total = pir.reduce_sum %stored {axes = [0], keepdims = true}
  %normal = pir.normalize %inline {axes = [0], epsilon = 11.0}
  %whole = pir.cast %shifted {to = i32} : tensor<1x2xi32>
  %checked = pir.check %tabled, 1 {message = "never"}
  %part = pir.slice %stored, 1, 6, 2 {axes = [0]}
  %ranked = pir.refine %any : tensor<?xf64>
  pir.neg %x

  // Regions.
  %either, %side = pir.if %flag {
    pir.yield %part, 1
  } else {
    pir.yield %inline, 2
  } : tensor<?xf32>, tensor<i64>
  %empty = pir.array_create : array<i32>
  %list, %n = pir.while true (%l = %empty : array<tensor<?xi32>>, %i = 0) {
    %item = pir.array_read %items, %i
    %longer = pir.array_append %l, %item
    %j = pir.add %i, 1
    %again = pir.lt %j, %größe.$1
    pir.yield %again, %longer, %j
  }
  %rest, %last = pir.array_pop %list
  %joined = pir.array_concat %rest {axis = 0}

  pir.return %special, %splat, %large, %none, %truths, %highest, %lowest, %mask, %total, %normal,
    %whole as "whole", %checked, %ranked, %either, %side, %joined, %last, %list as "the list"
}
weights {
  "tabled" = "AQAAAP7///8=",
}
