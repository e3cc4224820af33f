// A decoding loop: each trip attends to a cache, and adds its own row. Past 192 rows, neighbours are averaged.
//
//   pir-run examples/attention.pir --random-inputs --input steps=400 --report report.html
pir.program version 1 (%prompt: tensor<32x256xf32>, %mix: tensor<256x256xf32>, %steps: tensor<i64>) {
  %weights = pir.sub %mix, 0.5
  %start = pir.slice %prompt, 31, 32, 1 {axes = [0]}
  %any = pir.gt %steps, 0
  %last, %kept, %done = pir.while %any (%state = %start, %cache = %prompt : tensor<?x256xf32>, %i = 0) {
    %query = pir.matmul %state, %weights
    %keys = pir.transpose %cache {perm = [1, 0]}
    %scores = pir.matmul %query, %keys
    %scaled = pir.mul %scores, 0.002
    %shares = pir.softmax %scaled {axes = [1]}
    %context = pir.matmul %shares, %cache
    %row = pir.tanh %context
    %longer = pir.concat %cache, %row {axis = 0}
    %length = pir.dim %longer {axis = 0}
    %full = pir.ge %length, 192
    %next = pir.if %full {
      %pairs = pir.reshape %longer, 96, 2, 256
      %sums = pir.reduce_sum %pairs {axes = [1]}
      %means = pir.mul %sums, 0.5
      pir.yield %means
    } else {
      pir.yield %longer
    }
    %j = pir.add %i, 1
    %again = pir.lt %j, %steps
    pir.yield %again, %row, %next, %j
  }
  pir.return %last as "state"
}
