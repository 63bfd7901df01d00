// These are no operators, since the dispatcher would take most of a step's host time. Those that compute take
// DLPack's exchange API first, and do nothing but return false if a tensor is not contiguous. The tuples are
// those of _ops/adamw.py.
#include "bindings/adamw.h"

#include <array>
#include <vector>

#include "bindings/dlpack.h"
#include "torch_backend.h"

namespace te::bindings {
namespace {

using pybind11::dict;
using pybind11::handle;
using pybind11::list;
using pybind11::tuple;

using Parameters = std::vector<te_adamw_parameter>;

template <typename Last>
bool run(const VectorReader &reader,
         te_status (*function)(const te_context *, te_adamw_parameter *, int64_t, Last),
         Parameters &parameters, const Last &last) {
  if (!reader.all_contiguous()) return false;
  const pybind11::gil_scoped_release unlocked;
  backend::run_on(reader.device(), function, parameters.data(), static_cast<int64_t>(parameters.size()),
                  last);
  return true;
}

bool sum_squares(handle api, const list &gradients, handle out) {
  VectorReader reader(api);
  Parameters parameters(gradients.size());
  for (size_t i = 0; i < parameters.size(); i++) parameters[i].gradient = reader.read(gradients[i]);
  return run(reader, te_sum_squares, parameters, reader.read(out));
}

// Borrowed from the list.
handle item(const list &column, size_t index) {
  if (index >= static_cast<size_t>(PyList_GET_SIZE(column.ptr()))) throw pybind11::index_error();
  return PyList_GET_ITEM(column.ptr(), static_cast<Py_ssize_t>(index));
}

// Borrowed from the dict, or null.
handle find(handle mapping, handle key) {
  PyObject *found = PyDict_GetItemWithError(mapping.ptr(), key.ptr());
  if (!found && PyErr_Occurred()) throw pybind11::error_already_set();
  return found;
}

handle entry(handle state, handle key) {
  const handle found = find(state, key);
  if (!found) throw pybind11::key_error(key.cast<std::string>());
  return found;
}

// Hashing a tensor runs Python, so this first tries the entry that follows the last one it gave.
handle next_state(const dict &states, handle weight, Py_ssize_t &position) {
  PyObject *key = nullptr;
  PyObject *state = nullptr;
  Py_ssize_t next = position;
  if (!PyDict_Next(states.ptr(), &next, &key, &state) || key != weight.ptr()) return find(states, weight);
  position = next;
  return state;
}

// A list that is filled without pybind11's `append`, which takes several times as long.
class Column {
 public:
  explicit Column(size_t room) : list_(room) {}

  void add(handle value) { PyList_SET_ITEM(list_.ptr(), size_++, Py_NewRef(value.ptr())); }

  list finish() {
    if (PyList_SetSlice(list_.ptr(), size_, PY_SSIZE_T_MAX, nullptr) != 0)
      throw pybind11::error_already_set();
    return list_;
  }

 private:
  list list_;
  Py_ssize_t size_ = 0;
};

// `names` are "grad" and then the keys of a state, in the order of the columns.
tuple gather(const list &all, const dict &states, const tuple &names) {
  const std::array<handle, 4> keys{names[0], names[1], names[2], names[3]};
  const size_t count = all.size();
  Column weights(count), gradients(count), exp_avgs(count), exp_avg_sqs(count), steps(count), places(count);
  list stateless;
  Py_ssize_t position = 0;
  for (size_t place = 0; place < count; place++) {
    const handle weight = item(all, place);
    const pybind11::object gradient = pybind11::getattr(weight, keys[0]);
    if (gradient.is_none()) continue;
    const handle state = next_state(states, weight, position);
    if (!state || PyObject_Not(state.ptr())) {
      stateless.append(weight);
      continue;
    }
    weights.add(weight);
    gradients.add(gradient);
    exp_avgs.add(entry(state, keys[1]));
    exp_avg_sqs.add(entry(state, keys[2]));
    steps.add(entry(state, keys[3]));
    places.add(pybind11::int_(place));
  }
  return make_tuple(stateless, weights.finish(), gradients.finish(), exp_avgs.finish(), exp_avg_sqs.finish(),
                    steps.finish(), places.finish());
}

// Each of the groups serves its count of consecutive parameters.
Parameters read_parameters(VectorReader &reader, const tuple &columns, const list &counts,
                           const list &groups) {
  const list weights = columns[0], gradients = columns[1], exp_avgs = columns[2], exp_avg_sqs = columns[3];
  const list steps = columns[4], places = columns[5], first_elements = columns[6];
  const bool has_shards = !first_elements.empty();
  Parameters parameters;
  parameters.reserve(weights.size());
  for (size_t group = 0; group < groups.size(); group++) {
    const size_t end = parameters.size() + counts[group].cast<size_t>();
    if (end == parameters.size()) continue;
    const tuple fields = groups[group];
    const auto number = [&](size_t field) { return fields[field].cast<double>(); };
    const bool is_number = pybind11::isinstance<pybind11::float_>(fields[0]);
    const te_tensor lr = is_number ? te_tensor{} : reader.read(fields[0]);
    const te_adamw_options options{is_number ? number(0) : 0, number(1), number(2), number(3), number(4)};
    for (size_t i = parameters.size(); i < end; i++) {
      const auto read = [&](const list &column) { return reader.read(item(column, i)); };
      parameters.push_back({read(weights), read(gradients), read(exp_avgs), read(exp_avg_sqs), read(steps),
                            lr, options, item(places, i).cast<int64_t>(),
                            has_shards ? item(first_elements, i).cast<int64_t>() : 0});
    }
  }
  if (parameters.size() != weights.size())
    throw std::invalid_argument("the groups do not hold every parameter");
  return parameters;
}

bool adamw(handle api, const tuple &columns, const list &counts, const list &groups, const tuple &clipping) {
  VectorReader reader(api);
  Parameters parameters = read_parameters(reader, columns, counts, groups);
  const auto read = [&](size_t field) { return reader.read(clipping[field]); };
  return run(reader, te_adamw, parameters,
             te_adamw_clipping{clipping[0].cast<double>(), read(1), read(2), read(3), read(4), read(5)});
}

}  // namespace

void define_adamw(pybind11::module_ &module) {
  pybind11::register_exception<MixedDevices>(module, "MixedDevices", PyExc_ValueError);
  module.def("gather_parameters", gather);
  module.def("sum_squares", sum_squares);
  module.def("adamw", adamw);
}

}  // namespace te::bindings
