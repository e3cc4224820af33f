// The largest singular value of a matrix, by power iteration on its Gram matrix. A good subject for --report:
//
//   pir-run examples/power_iteration.pir --random-inputs --report report.html
pir.program version 1 (%a: tensor<512x256xf32>) {
  %centred = pir.sub %a, 0.49
  %flipped = pir.transpose %centred {perm = [1, 0]}
  %gram = pir.matmul %flipped, %centred
  %start = pir.constant 1.0 : tensor<256x1xf32>
  %axis, %largest = pir.while true (%v = %start, %before = 0.0) {
    %image = pir.matmul %gram, %v
    %squares = pir.mul %image, %image
    %total = pir.reduce_sum %squares {axes = [0, 1]}
    %length = pir.sqrt %total
    %unit = pir.div %image, %length
    %change = pir.sub %length, %before
    %distance = pir.abs %change
    %tolerance = pir.mul %length, 1e-5
    %again = pir.gt %distance, %tolerance
    pir.yield %again, %unit, %length
  }
  %sigma = pir.sqrt %largest
  // What is left of the matrix without its main component.
  %scores = pir.matmul %centred, %axis
  %row = pir.transpose %axis {perm = [1, 0]}
  %component = pir.mul %scores, %row
  %rest = pir.sub %centred, %component
  pir.return %sigma as "sigma", %rest as "rest"
}
